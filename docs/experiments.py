"""Run both papers' comparisons, and write docs/tables.md: python -m docs.experiments FRLL_MORPHS_DIRECTORY

Every network trains on the shipped detector's portraits, and is tested on their test subjects and on FRLL-Morphs.
It needs the `faces` extra. After an interruption, it resumes from runs/tables.
"""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import train
from lab.utils.run_state import create_output_directory

RUNS = Path("runs/tables")
PORTRAITS = "--data congress --data 3dsk --data canada --fold 1/10"
TOOLS = {"opencv": "OpenCV", "facemorpher": "FaceMorpher", "webmorph": "WebMorph", "stylegan": "StyleGAN"}

AGHDAIE = f"{PORTRAITS} --fresh 3072 --epochs 2"
# The default recipe would discard a block that makes validation worse. The paper's keeps it.
FINE_TUNING = (
    f"--checkpoint {RUNS}/6-bands --data {RUNS}/6-bands/split.csv --recipe paper "
    "--patch 80 --fresh 2048 --epochs 1 --schedule cycle --lr 1e-4"
)
# As in the paper, whole crops of stored morphs. The default augmentation would show print-scan to every network.
DAMER = f"{PORTRAITS} --size 128 --patch 0 --fresh 0 --augment 0 --epochs 3"


class Run(NamedTuple):
    title: str
    flags: str
    conditions: str = "digital"  # on FRLL-Morphs


BOTH = "digital,printscan"
TABLES = {
    "Inputs (Aghdaie, Table 3)": {
        "6-bands": Run("6 bands", f"--mode select {AGHDAIE}", BOTH),
        "48-bands": Run("48 bands", f"--mode select --keep 48 {AGHDAIE}"),
        "rgb": Run("RGB", f"--mode baseline --model rgb {AGHDAIE}"),
    },
    "Attention at `conv2d_3b` (Aghdaie, Tables 4-6 and 11)": {
        "no-block": Run("No block", f"--mode select {FINE_TUNING}"),
        "cbam": Run("Att. I", f"--mode attention --attention cbam@conv2d_3b {FINE_TUNING}"),
        "soft": Run("Att. II", f"--mode attention --attention soft@conv2d_3b {FINE_TUNING}"),
        "self": Run("Att. III", f"--mode attention --attention self@conv2d_3b {FINE_TUNING}"),
        "all-blocks": Run(
            "All three blocks",
            f"--mode attention --attention cbam@conv2d_3b,soft@conv2d_3b,self@conv2d_3b {FINE_TUNING}",
        ),
    },
    "PW-MAD and the baselines (Damer, Table 3)": {
        "pwmad": Run("PW-MAD", f"--mode pwmad {DAMER}", BOTH),
        "no-pixel-loss": Run("PW-MAD without the pixel loss", f"--mode pwmad --pixel-weight 0 {DAMER}", BOTH),
        "on-printscan": Run("PW-MAD trained on print-scan", f"--mode pwmad --train-on printscan {DAMER}", BOTH),
        "lbp": Run("LBP", f"--mode baseline --model lbp {PORTRAITS}", BOTH),
        "vgg16": Run("VGG16", f"--mode baseline --model vgg16 --size 128 {PORTRAITS}", BOTH),
        "inception-ft": Run("Inception-FT", f"--mode baseline --model inception-ft --size 128 {PORTRAITS}", BOTH),
        "inception-tfs": Run("Inception-TFS", f"--mode baseline --model inception-tfs {DAMER}", BOTH),
    },
}
ALL_RUNS = {name: run for table in TABLES.values() for name, run in table.items()}
COMPARISONS = [  # (first run, second run, condition): the papers expect the first to be better
    ("6-bands", "rgb", "digital"),
    ("48-bands", "rgb", "digital"),
    ("6-bands", "48-bands", "digital"),
    *((name, "no-block", "digital") for name in ("cbam", "soft", "self", "all-blocks")),
    *(
        ("pwmad", name, condition)
        for name in ("lbp", "vgg16", "inception-ft", "inception-tfs", "no-pixel-loss")
        for condition in BOTH.split(",")
    ),
    ("on-printscan", "pwmad", "printscan"),
]


def run_once(directory: Path, flags: str, *more: str) -> dict[str, Any]:
    """The metrics.json of `python train.py FLAGS`, which runs unless it has finished before."""
    if not (directory / "metrics.json").exists():
        trains = flags.split()[1] not in ("evaluate", "morph")
        # Only training resumes. The rest goes to a new directory, which is renamed once it is complete.
        out = directory if trains else create_output_directory("", flags.split()[1])
        if train.main([*flags.split(), *more, "--out", str(out), *["--resume"] * (out / "settings.json").exists()]):
            raise SystemExit(f"{directory} failed")
        directory.parent.mkdir(parents=True, exist_ok=True)
        out.rename(directory)
    return json.loads((directory / "metrics.json").read_text())


def train_and_test(name: str, frll: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The metrics on the portraits' test split, and on FRLL-Morphs."""
    own = run_once(RUNS / name, f"{ALL_RUNS[name].flags} --test-on digital")
    flags = f"--mode evaluate --checkpoint {RUNS / name} --test-on {ALL_RUNS[name].conditions} --people london"
    return own, run_once(RUNS / f"{name}-frll", flags, "--data", frll, "--data", "london")


def format_d_eer(result: dict[str, Any]) -> str:
    low, high = result["d_eer_interval"]
    return f"{100 * result['d_eer']:.1f} ({100 * low:.0f}-{100 * high:.0f})"


def format_difference(first: str, second: str, scores: str) -> str:
    """The paired comparison of two runs. `scores` is the path of a score file, with {} for the run's name."""
    directory = RUNS / "paired" / scores.format(f"{first}-{second}").replace("/", "-")
    files = [str(RUNS / scores.format(name)) for name in (first, second)]
    (comparison,) = run_once(directory, "--mode evaluate --scores", *files)["comparisons"]
    low, high = comparison["interval"]
    text = f"{100 * comparison['difference']:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
    return text if low <= 0 <= high else f"**{text}**"


def format_table(title: str, columns: list[str], rows: dict[str, list[str]]) -> str:
    lines = [["", *columns], ["---", *["--:"] * len(columns)], *([name, *cells] for name, cells in rows.items())]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_rates(own: dict[str, Any], frll: dict[str, Any]) -> list[str]:
    by_tool = [f"{100 * frll['by_attack'][tool]['d_eer']:.1f}" for tool in TOOLS]
    print_scan = frll["results"].get("printscan")
    return [format_d_eer(own), *by_tool, format_d_eer(frll), format_d_eer(print_scan) if print_scan else ""]


def main(frll: str) -> None:
    results = {name: train_and_test(name, frll) for name in ALL_RUNS}
    mmpmr = run_once(RUNS / "morphs", "--mode morph --data london")
    counts = [f"{r['n_bona_fide']} bona fide images and {r['n_morph']} morphs" for r in results["pwmad"]]
    columns = ["Test split", *TOOLS.values(), "FRLL-Morphs", "After print-scan"]
    differences = {
        f"{ALL_RUNS[first].title} minus {ALL_RUNS[second].title}": [""] * 3 for first, second, _ in COMPARISONS
    }
    for first, second, condition in COMPARISONS:
        row = differences[f"{ALL_RUNS[first].title} minus {ALL_RUNS[second].title}"]
        if condition == "digital":
            row[:2] = [format_difference(first, second, scores) for scores in ("{}/scores.csv", "{}-frll/scores.csv")]
        else:
            row[2] = format_difference(first, second, "{}-frll/scores-printscan.csv")
    parts = [
        "# Tables\n\nWritten by `python -m docs.experiments`. [Results](results.md#the-papers-claims) has the method "
        "and the verdicts.\nD-EERs are in %, with 95% intervals over subjects. The portraits' test split has "
        f"{counts[0]}, and FRLL-Morphs\n{counts[1]}, scored by tool and then pooled. Print-scan is simulated.\n",
        *(
            format_table(title, columns, {run.title: format_rates(*results[name]) for name, run in table.items()})
            for title, table in TABLES.items()
        ),
        format_table("Paired differences", [columns[0], *columns[-2:]], differences),
        "Negative favors the first. An interval in bold excludes 0.\n",
        format_table(
            f"MMPMR of {mmpmr['n_morph']} London morphs, by dlib's matcher (Damer, Table 2)",
            ["At FMR 0.1%", "At FMR 1%"],
            {
                f"{kind}, {condition}": [f"{100 * rate:.1f}" for rate in rates.values()]
                for condition, kinds in mmpmr["mmpmr"].items()
                for kind, rates in kinds.items()
            },
        ),
    ]
    Path(__file__).with_name("tables.md").write_text("\n".join(parts))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    main(sys.argv[1])
