"""An evaluation for people and programs: on the terminal, and as files."""

from kvcompress.eval.report.files import REPORT_NAMES, write_report

__all__ = ["REPORT_NAMES", "write_report"]
