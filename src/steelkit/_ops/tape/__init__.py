"""Reverse mode over Problems: what every family's gradient rules are written with."""
