"""Fits the broker to its host. Imports neither `broker` nor `workers`.

Every broker uses `placement`, so that and what it imports stay light. `tailrace tune` is `tuner`:
it probes the `host` and the `disk`, holds a `duel` for each setting that the `profiles` name, on
the `workloads`, and hands `advice` and a `config` back. `tailrace size` is `sizing`.
"""
