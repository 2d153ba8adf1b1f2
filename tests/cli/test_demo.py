import subprocess
import sys

from tilec.cli import demo, main


def test_the_demo_runs_each_emitter_without_torch():
    script = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('tilec', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", script, "demo"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("matches numpy exactly") == 3
    assert all(word in done.stdout for word in ("mma.sync (sm_80)", "wgmma (sm_90a)", "tcgen05 (sm_100a)", "acc: "))


def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    run = demo._run
    monkeypatch.setattr(demo, "_run", lambda kernel, a, b, simulate: run(kernel, a, -b, simulate))
    assert main(["demo", "--simulate"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_a_missing_nvcc_is_a_message_and_no_traceback(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("TILEC_NVCC", str(tmp_path / "absent"))
    assert main(["demo"]) == 2
    assert "nvcc was not found" in capsys.readouterr().err
