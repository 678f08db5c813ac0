"""Benchmarks of tiered beside its peers. Run `python -m benchmarks --help`."""

from tiered._rig.sandbox import Sandbox

# In a session of its own, Redis preempts a client's I/O thread at each request. That keeps
# valkey-glide and django-vcache from batching, and costs them up to half their speed.
Sandbox.own_session = False
