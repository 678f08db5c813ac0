"""The real engine on several nodes, under a scheduler, a clock and a network that a seed decides.

    python -m tests.simulation --seeds 0:1000     judge many histories
    python -m tests.simulation --replay 17        print one, step by step

Tasks interleave wherever the engine awaits. Threads that are preempted between two awaits, forks,
the Lua scripts and the sockets are left to the tests on real servers.
"""
