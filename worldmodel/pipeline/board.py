"""A fitted model's diagnostics on the validation split, written to the trainer's loggers."""

from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from evaluation.report import model_figures
from worldmodel.dynamics.diagnostics import Diagnostics


def log_diagnostics(trainer: Trainer, found: Diagnostics) -> None:
    for logger in trainer.loggers:
        if forecasts := found.forecasts:
            curves = {name: error.sqrt() for name, error in forecasts.errors.items()}
            curves["coverage"] = forecasts.coverage
            for i in forecasts.counts.nonzero()[:, 0].tolist():
                logger.log_metrics({f"ahead/{n}": float(c[i]) for n, c in curves.items()}, i + 1)
        if isinstance(logger, TensorBoardLogger):
            sections = model_figures.draw(found._replace(forecasts=None))
            for section, figures in sections.items():
                for name, figure in figures.items():
                    logger.experiment.add_figure(f"{section}/{name}", figure, close=False)
        logger.finalize("success")
