"""Loops whose steps depend on each other.

    before:  for item in row:  h = tanh(item @ U + h @ W);  out.append(h * 2)
    after:   history = recur(lambda h, x: tanh(x + h @ W), items @ U);  out = history * 2

As a loop opens, a scan finds the state that each step starts from. Only what the state needs, and what depends on it,
goes into the scan. With the state known, the whole body is batched as any other is, and makes all its checks.
A loop that can stop early is first scanned for its number of steps, and then is a loop of that many.
"""

from jagfuse.passes.batching.scans.lessons import Again, Lessons
from jagfuse.passes.batching.scans.scan import Scan, count_steps, needs_scan, scan_for
from jagfuse.passes.batching.scans.slices import feeds_back

__all__ = ["Again", "Lessons", "Scan", "count_steps", "feeds_back", "needs_scan", "scan_for"]
