"""What a trial needs on systems that the tests do not run on, simulated on this one."""

import pytest

from graphscope._fix.launch import Launcher
from graphscope._launch import confine
from graphscope._launch.program import Program

pytestmark = pytest.mark.slow

TRAINS = """
    model = nn.Linear(2, 1)
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
"""


def assert_runs_to_its_end(path, *, confined):
    if confined and (obstacle := confine.find_obstacle([])):
        pytest.skip(obstacle)
    launcher = Launcher(Program(str(path)), 1, 120, confined)
    with launcher.started():
        outcome = launcher.trace({})
    assert (outcome.error, outcome.refusal, outcome.steps) == (None, "", 1), outcome.stderr


def test_a_compiler_may_move_its_kernel_under_the_first_version_of_landlock(script, monkeypatch):
    """That version refuses each rename into another folder. Triton makes one in a fresh Python."""
    monkeypatch.setattr(confine, "_landlock_version", lambda: 1)
    program = """
        import subprocess, sys
        stores = '''if True:
            import os
            cache = os.environ["TORCHINDUCTOR_CACHE_DIR"]
            os.makedirs(f"{cache}/partial")
            open(f"{cache}/partial/kernel", "w").close()
            os.replace(f"{cache}/partial/kernel", f"{cache}/kernel")
        '''
        # Without `site`, a Python does not join the sandbox, and meets the refusal.
        assert subprocess.run([sys.executable, "-S", "-c", stores]).returncode != 0
        subprocess.run([sys.executable, "-c", stores.replace("partial", "other")], check=True)
    """
    assert_runs_to_its_end(script(program, TRAINS), confined=True)


def test_miopen_has_a_folder_that_compiled_code_can_write_to(script):
    program = """
        import subprocess
        for name in ("MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR"):
            subprocess.run(f'mkdir -p "${name}" && touch "${name}/db"', shell=True, check=True)
    """
    assert_runs_to_its_end(script(program, TRAINS), confined=True)


def test_a_spawned_process_reads_what_an_unconfined_trial_has_written(script, tmp_path):
    """On Windows and macOS no trial is confined, and a DataLoader spawns its workers."""
    program = f"""
        import multiprocessing, pathlib
        data = pathlib.Path({str(tmp_path / "data.txt")!r})
        if __name__ == "__main__":
            data.write_text("rows")
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.apply(data.read_text) == "rows"
    """
    assert_runs_to_its_end(script(program, TRAINS), confined=False)
    assert not (tmp_path / "data.txt").exists()
