import subprocess
import sys


def test_a_scan_without_metal_does_not_wait_for_torch():
    code = (
        "import sys, lsr_ct; from lsr_ct.simulation.phantom import torso;"
        "lsr_ct.correct_metal(torso(lsr_ct.Grid.square(96, 4.0), [100]), spacing_mm=(4, 4, 3));"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
