"""Labelled examples as their files hold them, and the windows in which a model reads long ones."""
