"""Drivers: for answers that need more than a plain call, such as a class or several processes.

A driver takes the student's function or class, and returns arrays and counts for a rubric to judge.
"""
