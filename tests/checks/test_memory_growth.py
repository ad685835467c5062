import pytest
from templates import (
    ACTIVATION_BYTES,
    MODEL_AND_CONTAINERS,
    evaluation_loop,
    growth_findings,
    indented,
    training_loop,
)

HOOK = """
    def remember(layer, args, output):
        {}
    handle = model[1].register_forward_hook(remember)
"""


@pytest.mark.parametrize("value", ["output.detach()", "output.detach().clone()"])
def test_inner_activations_that_a_hook_piles_up(run, value):
    finding = run(MODEL_AND_CONTAINERS, HOOK.format(f"kept.append({value})  # <-"), training_loop())
    message = finding.assert_blames("memory-growth").message
    assert f"grows by {ACTIVATION_BYTES // 1024} KiB in each step, because `kept` keeps" in message
    assert "(Tanh), an inner activation" in message


def test_inner_activations_that_pile_up_in_an_evaluation(run):
    loop = "with torch.no_grad():\n" + indented([evaluation_loop("model(torch.randn(8, 4))")])
    result = run(MODEL_AND_CONTAINERS, HOOK.format("kept.append(output)  # <-"), loop)
    assert "in each forward pass" in result.assert_blames("memory-growth").message


@pytest.mark.parametrize("onset", [9, 40])
@pytest.mark.parametrize("value", ["output.detach()", "copy"])
def test_activations_are_found_whichever_step_they_begin_at(run, value, onset):
    store = f"copy = output.detach()\n        if step >= {onset}: kept.append({value})  # <-"
    run(MODEL_AND_CONTAINERS, HOOK.format(store), training_loop(steps=onset + 7)).assert_blames(
        "memory-growth"
    )


def test_activations_are_found_late_in_an_evaluation(run):
    loop = "with torch.no_grad():\n" + indented(
        [evaluation_loop("model(torch.randn(8, 4))", batches=50)]
    )
    hook = HOOK.format("if batch > 40: kept.append(output)  # <-")
    run(MODEL_AND_CONTAINERS, hook, loop).assert_blames("memory-growth")


def test_batches_that_are_collected_get_a_note(run):
    (note,) = growth_findings(
        run(
            MODEL_AND_CONTAINERS,
            training_loop("if step > 20: kept.append(torch.randn(8, 4))", steps=30),
        )
    )
    assert (note.severity, note.location.label) == ("note", "stored here")
    assert "grows by 128 B in each step" in note.message


def test_the_piles_of_all_layers_are_one_finding(run):
    program = """
        class Block(nn.Linear):
            def __init__(self):
                super().__init__(64, 64)
                self.seen = []
            def forward(self, x):
                h = x.relu()
                self.seen.append(h.detach())  # <-
                return super().forward(h)
        for _ in range(3):
            model.insert(1, Block())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    """
    message = (
        run(MODEL_AND_CONTAINERS, program, training_loop()).assert_blames("memory-growth").message
    )
    assert f"by {3 * ACTIVATION_BYTES // 1024} KiB" in message
    assert "and 2 other holders keep `h`" in message


def test_a_closure_is_a_holder(run):
    program = """
        def watch(layer):
            seen = []
            def hook(layer, args, output):
                seen.append(output.detach())  # <-
            layer.register_forward_hook(hook)
        watch(model[1])
    """
    assert (
        "`seen`"
        in run(MODEL_AND_CONTAINERS, program, training_loop())
        .assert_blames("memory-growth")
        .message
    )


@pytest.mark.parametrize(
    ("keep", "rate"),
    [
        ("loss.detach()", "4 B"),
        ("logits.detach()", "64 B"),
        ("logits.detach().cpu().numpy()", "64 B"),
    ],
)
def test_collecting_outputs_or_losses_is_a_note_with_its_rate(run, keep, rate):
    (note,) = growth_findings(run(MODEL_AND_CONTAINERS, training_loop(f"kept.append({keep})")))
    assert (note.kind, note.severity) == ("memory-growth", "note")
    assert f"grows by {rate} in each step" in note.message
    assert "kept.append" in note.location.source


def test_a_script_is_not_confused_with_its_runner_which_is_also_called_main(script, cli):
    path = script(MODEL_AND_CONTAINERS, training_loop("kept.append(loss.detach())"))
    assert "memory grows by 4 B in each step" in cli("run", path).stdout


def test_a_value_that_the_model_returns_is_an_output_although_a_layer_takes_it(run):
    program = """
        class Encoder(nn.Sequential):
            def forward(self, x):
                code = self[0](x).tanh()
                return self[2](code), code
        model = Encoder(*model)
        with torch.no_grad():
            for _ in range(6):
                kept.append(model(torch.randn(8, 4))[1])
    """
    assert [
        finding.severity for finding in growth_findings(run(MODEL_AND_CONTAINERS, program))
    ] == ["note"]


def test_activations_that_are_read_afterwards_were_collected_on_purpose(run):
    result = run(
        MODEL_AND_CONTAINERS,
        HOOK.format("kept.append(output.detach())"),
        training_loop(),
        "torch.cat(kept)",
    )
    assert [finding.severity for finding in growth_findings(result)] == ["note"]


@pytest.mark.parametrize(
    "upkeep",
    [
        "del kept[:-5]",
        "if step % 6 == 5: kept.clear()",
        "if step % 6 == 5: kept = []",
        "if step == 5: handle.remove()",
    ],
)
def test_a_window_and_a_list_that_is_emptied_get_nothing(run, upkeep):
    hook = HOOK.format("kept.append(output.detach())")
    assert not growth_findings(run(MODEL_AND_CONTAINERS, hook, training_loop(upkeep, steps=16)))


def test_a_cache_that_the_model_reads_gets_nothing(run):
    program = """
        class Decoder(nn.Sequential):
            def forward(self, x):
                key = self[0](x)
                kept.append(key)
                return self[2](torch.stack(kept).mean(0))
        model = Decoder(*model)
        with torch.no_grad():
            for _ in range(8):
                model(torch.randn(8, 4))
    """
    assert not growth_findings(run(MODEL_AND_CONTAINERS, program))


def test_what_an_evaluation_collects_and_then_drops_gets_nothing(run):
    program = """
        @torch.no_grad()
        def validate():
            outputs = [model(torch.randn(8, 4)) for _ in range(6)]
            return torch.cat(outputs).mean().item()
    """
    assert not growth_findings(
        run(MODEL_AND_CONTAINERS, program, training_loop("if step % 3 == 0: validate()"))
    )


def test_what_a_library_collects_in_order_to_return_it_gets_nothing(
    run, script, tmp_path, monkeypatch
):
    (tmp_path / "site-packages").mkdir()
    library = """
        def generate(model, steps):
            scores = []
            for _ in range(steps):
                scores.append(model(torch.randn(8, 4)))
            return scores
    """
    path = script(library, name="site-packages/decoding.py")
    load = f"import runpy; generate = runpy.run_path({str(path)!r})['generate']"
    call = "with torch.no_grad(): generate(model, 40)"
    assert not growth_findings(run(MODEL_AND_CONTAINERS, load, training_loop(), call))
    assert growth_findings(run(MODEL_AND_CONTAINERS, library, training_loop(), call))


def test_copies_of_an_inner_activation_whose_store_is_not_found(run):
    hook = """
        def remember(layer, args, output):
            getattr(kept, "append")(output.detach().clone())
        model[1].register_forward_hook(remember)
    """
    (finding,) = run(MODEL_AND_CONTAINERS, hook, training_loop()).alarms
    assert finding.kind == "memory-growth"
    assert "inner activation" in finding.message
