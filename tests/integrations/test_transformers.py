"""Real models that nobody here wrote, and the Trainer."""

import contextlib
import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch

import graphscope

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
# The class, its configuration, and the call in `forward` after which a fault is planted.
MODELS = {
    "gpt2": ("GPT2LMHeadModel", {**TEXT, "n_embd": 16, "n_layer": 2, "n_head": 2}, r"self\.c_fc\("),
    "bert": ("BertForMaskedLM", {**TEXT, **SMALL}, r"self\.intermediate_act_fn\("),
    "llama": ("LlamaForCausalLM", {**TEXT, **SMALL}, r"self\.post_attention_layernorm\("),
    "t5": (
        "T5ForConditionalGeneration",
        {
            **TEXT,
            "d_model": 16,
            "d_ff": 32,
            "d_kv": 8,
            "num_layers": 2,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        },
        r"self\.wi\(",
    ),
    "vit": (
        "ViTForImageClassification",
        {**SMALL, "image_size": 16, "patch_size": 8},
        r"self\.layernorm_after\(",
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        r"self\.normalization\(",
    ),
}
FAULTS = {
    "{0} = {0}.detach()": "graph-cut",
    "{0} = {0}.data": "graph-cut",
    "{0} = torch.from_numpy({0}.detach().numpy() * 1)": "graph-cut",
    "{0} = torch.tensor({0}.tolist())": "graph-cut",
    "{0} = {0}.sigmoid(); {0} += 1": "inplace-conflict",
}


def train(cls, settings):
    model = cls(cls.config_class(**settings))
    tokens = torch.randint(3, 50, (4, 6))
    images = {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.tensor([0, 1, 0, 1])}
    batch = {"input_ids": tokens, "labels": tokens} if "vocab_size" in settings else images
    optimizer = torch.optim.AdamW(model.parameters())
    with contextlib.suppress(RuntimeError), graphscope.trace(show=False) as trace:
        for _ in range(2):
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
    return trace


@pytest.mark.parametrize("family", MODELS)
def test_a_model_is_quiet(family):
    name, settings, _ = MODELS[family]
    trace = train(getattr(transformers, name), settings)
    assert re.match(
        r"<graphscope: gradients flow: (\d+) of \1 parameters were updated",
        repr(trace),
    )


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("family", MODELS)
def test_a_line_planted_in_a_copy_is_blamed(family, fault, tmp_path, monkeypatch):
    name, settings, call = MODELS[family]
    original = sys.modules[getattr(transformers, name).__module__]
    source = Path(original.__file__).read_text(encoding="utf-8")
    site = re.search(rf"^( +)(\w+) = {call}.*\)\n", source, re.MULTILINE)
    planted = f"{site[1]}{fault.format(site[2])}"
    path = tmp_path / "modeling.py"
    path.write_text(f"{source[: site.end()]}{planted}\n{source[site.end() :]}", encoding="utf-8")
    spec = importlib.util.spec_from_file_location(f"{original.__name__}_copy", path)
    copy = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, copy)
    spec.loader.exec_module(copy)

    first = train(getattr(copy, name), settings).findings[0]
    assert (first.kind, first.location.file, first.location.source) == (
        FAULTS[fault],
        str(path),
        planted,
    )


def test_a_pooler_that_the_library_leaves_unused_is_a_note(run):
    result = run(f"""
        import transformers
        model = transformers.BertModel(transformers.BertConfig(**{SMALL}))
        model(torch.ones(1, 4).long()).last_hidden_state[0, 0, 0].backward()
    """)
    result.assert_quiet()
    assert [note.parameters for note in result.notes] == [
        ("pooler.dense.weight", "pooler.dense.bias")
    ]


TRAINER = """
    import peft, transformers
    from graphscope.integrations.transformers import GraphscopeCallback
    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            loss = model(**inputs).loss
            {}  # <-
    model = peft.get_peft_model(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **{})),
        peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"),
    )
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=4,
        gradient_checkpointing=True, use_cpu=True, save_strategy="no", report_to="none",
    )
    rows = [dict(input_ids=ids, labels=ids) for ids in torch.randint(50, (16, 8))]
    callback = GraphscopeCallback(steps=3, show=False)
    Trainer(model, arguments, train_dataset=rows, callbacks={}).train()
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("by_callback", [False, True])
@pytest.mark.parametrize(
    ("ending", "kinds"),
    [
        ("return loss", []),
        ("return loss.detach()", ["graph-cut"]),
        ("return torch.tensor(loss.item(), requires_grad=True)", ["detached-leaf"]),
    ],
)
def test_the_trainer_with_lora(run, by_callback, ending, kinds):
    result = run(
        TRAINER.format(ending, SMALL, "[callback]" if by_callback else "[]"), traced=not by_callback
    )
    if by_callback:
        result.trace = result.names["callback"].trace
    if kinds:
        result.assert_blames(*kinds)
    else:
        result.assert_quiet()
        assert (
            f"4 of 4 trainable parameters were updated in {3 if by_callback else 4} steps"
            in repr(result.trace)
        )
    torch.ones(1)
    assert torch._C._len_torch_function_stack() == 0


def test_a_loop_under_accelerate(run):
    program = """
        import accelerate
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = nn.Linear(2, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        for _ in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(model(torch.randn(2)).square().sum())  # <-
                optimizer.step()
                {}
    """
    run(program.format("optimizer.zero_grad()")).assert_quiet()
    run(program.format("pass")).assert_blames("step-order")
