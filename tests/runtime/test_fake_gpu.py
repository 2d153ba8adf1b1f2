import subprocess
import sys
from pathlib import Path

import pytest

import tilec
from tilec.runtime import driver

pytestmark = pytest.mark.skipif(driver.is_available(), reason="a real driver is loaded; test_gpu.py uses it")


@pytest.mark.slow
def test_the_gpu_path_against_a_fake_driver():
    pytest.importorskip("torch")
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("on_fake_gpu.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_without_a_driver_the_error_points_to_the_simulator():
    with pytest.raises(tilec.DeviceError, match=r"(?s)(driver|cuInit).*simulator"):
        driver.current_device()
