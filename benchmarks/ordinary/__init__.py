"""Ordinary models, in which kband has little to gain and must cost little."""
