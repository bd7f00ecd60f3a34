"""Objectives whose examples come from labelled records, and not from windows of text."""
