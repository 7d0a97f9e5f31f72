"""Latency from a key press on an explorer slider to the redrawn charts, in JupyterLab.

python tests/bench/redraw.py RUN [SCREENSHOT.png]
"""

import argparse
import shutil
import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Page, sync_playwright

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from test_explorer import click_profile_label, open_explorer

# `window.redrawLatency` resolves to the time from the key press to the change of the last chart.
START_TIMER_SCRIPT = """() => {
  window.redrawLatency = new Promise(resolve => {
    let keyPressTime;
    const recordKeyPress = () => keyPressTime = performance.now();
    document.addEventListener('keydown', recordKeyPress, {once: true, capture: true});
    new MutationObserver(() => resolve(performance.now() - keyPressTime)).observe(
      document.querySelector('.irfail-profile-chart'), {childList: true, subtree: true}
    );
  });
}"""
ARROW_KEYS = {"L": "ArrowLeft", "R": "ArrowRight"}
KEY_SEQUENCES = {"severity": "LLLLRRRR", "cue": "RRLLLRRR", "tile": "RRRRRRRR"}


def measure_latencies(page: Page, slider_name: str, key_sequence: str) -> list[float]:
    """Return the redraw latency, in milliseconds, of each key in `key_sequence`."""
    page.focus(f".irfail-{slider_name} .noUi-handle")
    latencies = []
    for key in key_sequence:
        page.evaluate(START_TIMER_SCRIPT)
        page.keyboard.press(ARROW_KEYS[key])
        latencies.append(page.evaluate("window.redrawLatency"))
    return latencies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the output directory of a diagnosis or study")
    parser.add_argument("screenshot", nargs="?", help="a PNG file for a screenshot of the explorer")
    arguments = parser.parse_args()
    with sync_playwright() as playwright, TemporaryDirectory() as jupyter_directory:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 1500})
        with open_explorer(page, arguments.run, Path(jupyter_directory)):
            for slider_name, key_sequence in KEY_SEQUENCES.items():
                latencies = measure_latencies(page, slider_name, key_sequence)
                print(
                    f"{slider_name:9} median {statistics.median(latencies):4.0f} ms, "
                    f"maximum {max(latencies):4.0f} ms"
                )
            if arguments.screenshot:
                click_profile_label(page, "colour")
                page.wait_for_timeout(2000)
                page.screenshot(path=arguments.screenshot)


if __name__ == "__main__":
    main()
