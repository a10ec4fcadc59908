"""Audits, the lesson, and figures."""
