"""A study's report as HTML, figures and text, from its summary alone."""

from taskscope.report.page import write_report
from taskscope.report.wording import answer

__all__ = ["answer", "write_report"]
