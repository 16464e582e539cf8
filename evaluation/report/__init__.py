"""The results for people: a short summary, and a self-contained page."""

from evaluation.report.page import render_report
from evaluation.report.words import summary

__all__ = ["render_report", "summary"]
