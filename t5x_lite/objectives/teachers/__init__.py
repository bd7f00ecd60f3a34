"""Objectives that wrap another, and train a student beside a frozen MODEL."""
