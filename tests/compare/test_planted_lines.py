"""Real models: eager attention against fused, and with a change planted on a random line."""

import importlib
import importlib.util
import random
import re
import sys
from pathlib import Path

import pytest
import torch

import graphscope

pytestmark = pytest.mark.slow

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
MODELS = {
    "llama": ("LlamaForCausalLM", SIZES),
    "gpt_neox": ("GPTNeoXForCausalLM", SIZES),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 2, "n_head": 4, **NO_DROPOUT}),
}
CHANGES = ["{0} * 1.2", "{0}.roll(1)", "{0} * 0.5 + {0}.detach() * 0.5"]  # the last: backward


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Trace a copy of the model's source, as in a checkout, with some text after one line."""
    transformers = pytest.importorskip("transformers")

    def train_(name, attention, dtype=torch.float32, line=1, text=""):
        original = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
        lines = Path(original.__file__).read_text(encoding="utf-8").splitlines()
        lines[line - 1] += text
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}/models/{name}/modeling_{name}.py"
        path.parent.mkdir(parents=True)
        path.write_text("\n".join(lines), encoding="utf-8")
        spec = importlib.util.spec_from_file_location(original.__name__, path)
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        monkeypatch.undo()

        class_name, sizes = MODELS[name]
        tokens = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0}
        config = transformers.AutoConfig.for_model(
            name, use_cache=False, attn_implementation=attention, **tokens, **sizes
        )
        torch.manual_seed(0)
        model = getattr(module, class_name)(config).to(dtype).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        with graphscope.trace(show=False, values=True) as trace:
            for ids in torch.randint(50, (3, 2, 12)):
                optimizer.zero_grad()
                model(ids, labels=ids).loss.backward()
                optimizer.step()
        return trace

    return train_


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_fused_attention_agrees_with_eager(train, name, dtype):
    graphscope.diff(train(name, "eager", dtype), train(name, "sdpa", dtype)).assert_clean()


def test_nine_in_ten_planted_lines_are_named(train):
    rng, missed = random.Random(0), []
    for name in MODELS:
        reference, assigned = train(name, "eager"), {}
        for node in train(name, "sdpa").graph:
            place = node.location
            whole = place and re.fullmatch(r"\s+(\w+) = [^#]*[^(\[,]", place.source.split("#")[0])
            if (
                whole
                and node.grad
                and node.shape
                and "/models/" in place.file
                and "#" not in place.source
            ):
                assigned[place.line] = whole[1]
        for line, variable in rng.sample(sorted(assigned.items()), 10):
            text = f"; {variable} = {rng.choice(CHANGES).format(variable)}"
            diagnosis = graphscope.diff(reference, train(name, "sdpa", line=line, text=text))
            if [f.location and f.location.line for f in diagnosis.findings] != [line]:
                missed.append(f"{name}:{line}{text}\n{diagnosis}")
    assert len(missed) <= 3, "\n".join(missed)
