"""The scheduler. It does no I/O and has no clock: time is an argument, and what it wants done
is left in `Effects`. `FarmState` has what it knows, and `Farm` has a method for each event.
docs/architecture.md has a glossary.

One pick, from `Farm.pick`:

1. `Grants.grant` (holds/) starts an `Attempt`, with any hold that the request's key replaces.
2. `Placer.place` (placement/) runs the pipeline that `rules.py` lists: quotas, gates, then the
   hosts that the index (index/) keeps in order of rating, less those that a live rule closes.
3. The attempt charges each slot to its host, so the next request sees the load.
4. `Grants` enters the hold in the ledger. A `Refusal` instead names the rule in the way, and a
   request that may wait sleeps on it (queue/) until a change that could help.

What always holds between events:

- A host's `held_` figures are the sum of the slots charged to it.
- No GPU, bound CPU or unit of a counter is granted while a hold of the ledger has it.
- A hold stays in the ledger while a job runs under it, unless it is forced or the job is lost. A
  lost job that is seen again is charged again, even past a counter's total (jobs/).
- A request has all of its slots or none.
- No waiter fits, once `QueueService.is_busy` is false and the queue has had its budget.

A function that returns `Work` runs in steps, and anything may happen between two of them: see
`work.py`. Drive it to its end.
"""
