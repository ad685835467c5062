"""What only a fresh process shows: crashes, first imports, workers and missing names."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def python(script):
    def run(*parts, before="pass"):
        path = script(before, "import graphscope", *parts)
        done = subprocess.run([sys.executable, path], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_a_chain_200_000_deep_is_traced_diagnosed_and_freed(python):
    done = python("""
        with graphscope.trace() as trace:
            w = nn.Parameter(torch.ones(2))
            first = y = w.exp()
            for _ in range(200_000):
                y = y + 1
            first.add_(1)
            try:
                y.sum().backward()
            except RuntimeError:
                pass
            del y, first
        print(trace.to_dot().source)
    """)
    assert "1 error" in done.stdout
    assert "first 160,000 operations" in done.stdout


def test_the_first_optimizer_may_import_dynamo_inside_the_block(python):
    done = python("""
        import sys
        assert "torch._dynamo" not in sys.modules
        with graphscope.trace():
            model = nn.Linear(2, 1)
            optimizer = torch.optim.Adam(model.parameters())
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        def build(x):
            return x.sin() * torch.overrides.has_torch_function((x,))
        assert torch.compile(build, backend="eager", fullgraph=True)(torch.ones(2)).sum() == 0
    """)
    assert done.stdout.startswith("graphscope: gradients flow: 2 of 2 parameters")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers_are_left_alone(python, method):
    done = python(f"""
        class Modes(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return torch.ones(2) * torch._C._len_torch_function_stack()
        if __name__ == "__main__":
            model = nn.Linear(2, 1)
            with graphscope.trace():
                for x in torch.utils.data.DataLoader(Modes(), 2, num_workers=1, multiprocessing_context="{method}"):
                    assert not x.any()
                    model(x + 1).sum().backward()
    """)
    assert "gradients flow: 2 of 2" in done.stdout


def test_the_first_compile_may_happen_inside_the_block(python):
    python("""
        layer, x = nn.TransformerEncoderLayer(16, 2, batch_first=True).eval(), torch.randn(2, 5, 16)
        def compiled():
            torch.compiler.reset()
            with torch.no_grad():
                return torch.compile(layer, backend="eager", fullgraph=True)(x)
        with graphscope.trace():
            inside = compiled()
        assert torch.equal(inside, compiled())
    """)
