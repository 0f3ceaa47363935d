"""Turns a graph and a budget into a schedule. Knows no framework.

    planner      picks the plan for a budget, from the ladders with and without swapping
    ladder       a sequence of plans for one graph, each smaller and slower than the one before
    search       finds what to repeat and what to swap; its docstring has a worked example
    swapping     what transfers cost, and when they run
    ordering     orders in which every operation runs once
    allocator    what a framework's pool adds to a simulated peak
    caching      what PyTorch's caching allocator reserves on a GPU
    simulator    checks that a schedule is legal, and follows its memory
    overwriting  which inputs an operation may overwrite
    schedule     the steps that a plan consists of

`barriers` and `segments` fit a plan to a compiler that picks its own order. `loops` plans a loop of
equal steps, which needs no search.
"""
