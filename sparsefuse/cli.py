"""The `sparsefuse` command. Each subcommand imports what it needs, so `--help` loads no torch."""

import argparse
import logging
import signal
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from io import TextIOWrapper
from pathlib import Path

from sparsefuse.errors import InputError
from sparsefuse.pretrained import MODELS
from sparsefuse.process import starting_up


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may be in any encoding
    log = logging.getLogger("sparsefuse")
    log.setLevel(logging.INFO)
    handler = logging.StreamHandler()
    log.addHandler(handler)
    try:
        for module in getattr(args, "modules", ()):
            from sparsefuse.own_modules import import_own

            import_own(module)
        args.run(args)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    finally:
        log.removeHandler(handler)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sparsefuse", description="Label 3-D point clouds.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train a model and score it")
    train.add_argument("config", help="a config file, or the name of a shipped one")
    train.add_argument("--work-dir", help="where results go (default: a new folder in work_dirs/)")
    train.add_argument("--resume", action="store_true", help="go on from the work folder's last.ckpt")
    train.add_argument(
        "--auto-resume", dest="resume", action="store_const", const="auto", help="the same, or start if there is none"
    )
    train.add_argument("--amp", action="store_true", help="train in mixed precision")
    train.set_defaults(run=_train)

    test = commands.add_parser("test", help="score a checkpoint on the held-out data")
    test.add_argument("checkpoint")
    test.add_argument("--work-dir", help="where results go (default: a new folder beside the checkpoint)")
    test.add_argument("--noise", type=float, metavar="SIGMA", help="add Gaussian noise of this deviation to each point")
    test.add_argument(
        "--variations", action="store_true", help="also score it turned, thinned, with stray points, joined or sloped"
    )
    test.set_defaults(run=_test)

    for command in (train, test):
        command.add_argument(
            "--cfg-options",
            nargs="+",
            action="extend",
            default=[],
            metavar="KEY=VALUE",
            help="override config values, such as data.root=/data/s3dis",
        )

    pool = commands.add_parser("pool", help="give one score for the folds of a cross-validation")
    pool.add_argument("folds", nargs="+", metavar="DIR", help="work folders of train or test")
    pool.add_argument("--json", metavar="FILE", help="also write the scores to this new file")
    pool.set_defaults(run=_pool)

    predict = commands.add_parser("predict", help="label scans with a checkpoint")
    predict.add_argument("checkpoint", help=f"a file, or a shipped model: {', '.join(MODELS)}")
    predict.add_argument("scans", nargs="+", metavar="SCAN", help="files, or folders of them")
    predict.add_argument("-o", "--out", help="a file if it ends in a scan's suffix, and otherwise a folder")
    predict.add_argument("--format", metavar="SUFFIX", help="for a folder: laz, ply and so on (default: each input's)")
    predict.add_argument(
        "--unit",
        help="of scans that state none: m, cm, mm, km, ft, us-ft, in or deg; m,ft has heights in feet (default: m)",
    )
    predict.add_argument("--votes", type=int, help="passes over each block, with other samples and turns")
    predict.add_argument("--overlap", type=float, help="of neighbouring blocks, from 0 to 0.9")
    predict.add_argument("--memory", type=float, default=2.0, metavar="GB", help="for points (default: %(default)s)")
    predict.add_argument("--classify", action="store_true", help="also set `classification`, in the model's own codes")
    predict.add_argument("--class-map", nargs="+", default=[], metavar="CLASS=CODE", help="the same, in these codes")
    predict.add_argument(
        "--keep", nargs="+", type=int, metavar="CODE", default=[], help="codes that stay, although the model knows them"
    )
    predict.add_argument(
        "--replace", nargs="+", type=int, metavar="CODE", default=[], help="codes to replace, although it does not"
    )
    predict.add_argument("--height", action="store_true", help="add each point's height above the predicted ground")
    predict.add_argument("--no-extra-fields", action="store_true", help="leave out all that was not asked for")
    predict.add_argument("--separate", action="store_true", help="label each file alone, even where files adjoin")
    predict.add_argument("--overwrite", action="store_true", help="replace outputs that exist, finished or not ours")
    predict.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    predict.add_argument("--engine", help="replace the engine that the model trained on")
    predict.add_argument(
        "--dtype", default="auto", help="float32, bfloat16 or float16 (default: the fastest that agrees)"
    )
    predict.set_defaults(run=_predict)

    evaluate = commands.add_parser("evaluate", help="score labelled scans against one of their fields")
    evaluate.add_argument("scans", nargs="+", metavar="SCAN", help="files, or folders of them")
    evaluate.add_argument("--truth", default="classification", metavar="FIELD", help="(default: %(default)s)")
    evaluate.add_argument("--field", default="prediction", help="the labels to score (default: %(default)s)")
    evaluate.add_argument("--merge", nargs="+", default=[], metavar="CODE=CODES", help="such as 5=3,4, in both fields")
    evaluate.add_argument(
        "--ignore", nargs="*", type=int, metavar="CODE", help="true codes that are not scored (default: 0, 1 and noise)"
    )
    evaluate.add_argument("--corrected", action="store_true", help="accept a `classification` that predict has written")
    evaluate.add_argument("--json", metavar="FILE", help="also write all scores here")
    evaluate.add_argument("--csv", metavar="FILE", help="also write each class's scores here")
    evaluate.set_defaults(run=_evaluate)

    export = commands.add_parser("export", help="write a checkpoint's network as an ONNX file")
    export.add_argument("checkpoint")
    export.add_argument("-o", "--out", required=True, metavar="FILE", help="such as model.onnx")
    export.set_defaults(run=_export)

    for command in (test, predict, export):
        command.add_argument(
            "--import",
            dest="modules",
            action="append",
            default=[],
            metavar="MODULE",
            help="first run this module or .py file, which registers parts of your own",
        )

    info = commands.add_parser("info", help="show a scan's fields, extent and labels, or a checkpoint's classes")
    info.add_argument("scans", nargs="+", metavar="PATH", help="scans, folders of them, or checkpoints")
    info.set_defaults(run=_info)

    view = commands.add_parser("view", help="open a labelled scan in Open3D")
    view.add_argument("scan")
    view.add_argument("--field", default="prediction", help="the labels to colour by (default: %(default)s)")
    view.set_defaults(run=_view)

    doctor = commands.add_parser("doctor", help="check each engine, and say how to mend it")
    doctor.set_defaults(run=_doctor)

    bench = commands.add_parser("bench", help="check and time ops, models and commands beside their peers")
    bench.add_argument("--data", metavar="PATH", help="S3DIS, or your own scan or folder (default: generated rooms)")
    bench.add_argument("--baselines", metavar="DIR", help="a folder of baseline networks; its code is run")
    bench.add_argument("--against", metavar="DIR", help="a checkout of another version, whose training steps are peers")
    bench.add_argument(
        "--predict", nargs=2, metavar=("CHECKPOINT", "SCAN"), help="also label this LAZ file, beside PDAL"
    )
    bench.add_argument("--device", help="cpu or cuda (default: cuda if there is one)")
    bench.add_argument(
        "--only", metavar="TEXT", default="", help="run the cases whose name holds this text, or any of a|b"
    )
    bench.add_argument("--points", type=int, default=8192, help="points in a block (default: %(default)s)")
    bench.add_argument("--repeats", type=int, help="timed calls for each row (default: 5, or 50 on a GPU)")
    bench.add_argument("--json", metavar="FILE", help="also write the rows here")
    bench.add_argument("--plot", metavar="FILE", help="also draw the ratios here, as a PNG")
    bench.add_argument("--list", action="store_true", help="only name the cases")
    bench.set_defaults(run=_bench)
    return parser


def _train(args: argparse.Namespace) -> None:
    with starting_up():
        from sparsefuse.config import parse_options
        from sparsefuse.training.run import train

    _allow_tf32()
    train(args.config, args.work_dir, args.resume, args.amp, parse_options(args.cfg_options))


def _allow_tf32() -> None:
    """Without it, float32 products cannot use a GPU's tensor cores. A config runs later, and can turn it off."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True


def _test(args: argparse.Namespace) -> None:
    with starting_up():
        from sparsefuse.config import parse_options
        from sparsefuse.training.run import test

    noise = {} if args.noise is None else {"evaluation.noise": args.noise}
    test(args.checkpoint, args.work_dir, parse_options(args.cfg_options) | noise, args.variations)


def _pool(args: argparse.Namespace) -> None:
    from sparsefuse.training.folds import pool_folds

    pool_folds([Path(fold) for fold in args.folds], args.json and Path(args.json))


def _predict(args: argparse.Namespace) -> None:
    with starting_up():
        from sparsefuse.config import parse_options
        from sparsefuse.inference.files import predict_files

    for name in ("SIGTERM", "SIGHUP"):  # exit cleanly, so that the files on disk are removed
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is not signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    options = {key: getattr(args, key) for key in ("device", "votes", "overlap", "unit", "memory", "engine", "dtype")}
    options |= {key: getattr(args, key) for key in ("classify", "keep", "replace", "separate", "height")}
    options["extra_fields"] = not args.no_extra_fields
    class_map = parse_options(args.class_map, "--class-map")
    predict_files(args.checkpoint, args.scans, args.out, args.format, class_map, args.overwrite, **options)


def _evaluate(args: argparse.Namespace) -> None:
    from rich.console import Console

    from sparsefuse.inference import evaluation

    try:
        merge = {int(code): [*map(int, others.split(","))] for code, others in (text.split("=") for text in args.merge)}
    except ValueError:
        raise InputError(f"--merge takes groups such as 5=3,4, not '{' '.join(args.merge)}'") from None
    outputs = {
        Path(path): save for path, save in ((args.json, evaluation.save_json), (args.csv, evaluation.save_csv)) if path
    }
    scores = evaluation.evaluate(args.scans, args.truth, args.field, merge, args.ignore, args.corrected)
    if taken := {path.resolve() for path in outputs} & {Path(name).resolve() for name in scores["files"]}:
        raise InputError(f"'{taken.pop()}' is an input, and is never written over")
    Console(soft_wrap=True).print(*evaluation.report(scores), sep="\n")
    for path, save in outputs.items():
        save(path, scores)


def _export(args: argparse.Namespace) -> None:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("export needs ONNX and ONNX Runtime: pip install 'sparsefuse[onnx]'")
    with starting_up():
        from sparsefuse.export.files import export

    export(args.checkpoint, args.out)


def _info(args: argparse.Namespace) -> None:
    from rich.console import Console

    from sparsefuse.io import find
    from sparsefuse.io.summary import summarize

    console = Console(soft_wrap=True, markup=False, highlight=False)
    for path in map(Path, args.scans):
        if path.suffix.lower() == ".ckpt" or (str(path) in MODELS and not path.exists()):
            from sparsefuse.models.checkpoint import read_checkpoint

            console.print(path, *read_checkpoint(path).summary(), sep="\n")
        else:
            files = [file for file, _ in find([path])]
            console.print(*summarize(files[0] if len(files) == 1 else path, files), sep="\n")


def _view(args: argparse.Namespace) -> None:
    from sparsefuse.inference.viewer import view

    view(args.scan, args.field)


def _doctor(args: argparse.Namespace) -> None:
    from sparsefuse.engines.doctor import doctor

    if not doctor():
        sys.exit(1)


def _bench(args: argparse.Namespace) -> None:
    from sparsefuse.bench import bench

    peers = args.baselines, args.against, args.predict
    bench(args.data, *peers, args.device, args.only, args.points, args.repeats, args.json, args.plot, args.list)
