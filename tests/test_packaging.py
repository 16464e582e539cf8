import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_wheel_built_from_the_sdist_runs_the_default_preset(tmp_path):
    python("-m", "build", "--no-isolation", "--outdir", str(tmp_path), cwd=ROOT)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    script = """import worldmodel, evaluation, controllers
from worldmodel.pipeline.cli import main
from worldmodel.pipeline.config import presets
files = [package.__file__ for package in (worldmodel, evaluation, controllers)]
print(*files, presets()["sepsis"], sep="\\n")
quick = [f"--{stage}.trainer.max_steps=2" for stage in ("model", "controller", "finetune")]
raise SystemExit(main(["run", "--out", "run", "--process.episodes=100", *quick]))"""
    sources = python("-c", script, cwd=site).splitlines()[:4]
    assert all(Path(source).is_relative_to(site.resolve()) for source in sources)
    assert (site / "run" / "report.html").is_file()


def test_help_imports_nothing_heavy(tmp_path):
    script = """import sys
from worldmodel.pipeline.cli import build_parser
assert "fit-controller" in build_parser().format_help()
print({"torch", "polars", "lightning", "numpy"} & set(sys.modules))"""
    assert python("-c", script, cwd=tmp_path) == "set()\n"
