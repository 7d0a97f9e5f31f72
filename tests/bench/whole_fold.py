"""A time profile of one fold of the study, and a check that no work is repeated.

python tests/bench/whole_fold.py [SOURCE] [options of `irfail study`]

It runs the command itself, including notebooks and report, on one worker. A training is repeated if
another had the same method, initial weights, tiles, seed and settings. A pass is repeated, tile by
tile, if the same function has run the same network on that tile at the same precision, whether as a
model or as a part of one. CKA compares the tiles of a batch with each other, so its pass is
repeated only if the whole set of tiles is. The exit status is 1 if any work is repeated.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

PREDICTION_PASS = "forward.compute_outputs"  # every study makes this pass


def run_instrumented_study(
    directory: Path, source: str = "phantom:", *options: str
) -> tuple[float, pd.DataFrame]:
    """Return the study's wall time in seconds, and the log that `install_logging` describes."""
    log_path = directory / "log.jsonl"
    # Python imports `sitecustomize` at startup, so workers and kernels are instrumented too.
    (directory / "sitecustomize.py").write_text(
        "import pathlib, instrumentation\n"
        f"instrumentation.install_logging(pathlib.Path({str(log_path)!r}))\n"
    )
    import_paths = [str(directory), str(Path(__file__).parent.absolute())]
    if os.environ.get("PYTHONPATH"):
        import_paths.append(os.environ["PYTHONPATH"])
    config_path = directory / "one_fold.toml"
    config_path.write_text("folds = 1\ntest_share = 0.3\nworkers = 1\n")
    arguments = ["study", source, "--out", directory / "run", "--config", config_path, *options]
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", "from irfail.cli import main; raise SystemExit(main())", *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)},
        check=True,
    )
    wall_seconds = time.perf_counter() - start_time
    return wall_seconds, pd.read_json(log_path, lines=True, dtype={"key": str})


def tabulate_events(log: pd.DataFrame) -> pd.DataFrame:
    """Return the name, tile count, repeated tile count and seconds of each non-empty event."""
    if not (log["name"] == PREDICTION_PASS).any():
        raise RuntimeError(
            f"the log has no pass named {PREDICTION_PASS!r}, so passes are not being recorded; "
            "update instrumentation.py to match the package"
        )
    log = log[log["tiles"].map(bool)].sort_values("start", ignore_index=True)
    # Time in which events overlap is attributed to the one that started first.
    exclusive_start = log["start"].clip(lower=log["end"].cummax().shift())
    is_repeated = log.explode("tiles").duplicated(["key", "tiles"])
    return pd.DataFrame(
        {
            "name": log["name"].where(log["kind"] == "pass", "training"),
            "tiles": log["tiles"].map(len),
            "repeated": is_repeated.groupby(level=0).sum(),
            "seconds": (log["end"] - exclusive_start).clip(lower=0),
        }
    )


def main() -> int:
    with TemporaryDirectory() as directory:
        wall_seconds, log = run_instrumented_study(Path(directory), *sys.argv[1:])
    events = tabulate_events(log)
    totals = events.groupby("name").agg(
        calls=("tiles", "size"),
        tiles=("tiles", "sum"),
        repeated=("repeated", "sum"),
        seconds=("seconds", "sum"),
    )
    print(totals.sort_values("seconds", ascending=False).round(1))
    necessary_seconds = (events["seconds"] * (1 - events["repeated"] / events["tiles"])).sum()
    print(
        f"{necessary_seconds:.0f} s of {wall_seconds:.0f} s "
        f"({necessary_seconds / wall_seconds:.0%}) in necessary trainings and passes"
    )
    return 1 if events["repeated"].any() else 0


if __name__ == "__main__":
    sys.exit(main())
