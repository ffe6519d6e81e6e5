"""Remote drafting, as in the SPECTRE paper: a small model's server drafts for large ones over the network.

`client` runs in the target, `paceline.draft_service` in the drafter, and `wire` defines the messages between them.

While the target verifies a draft, the drafter makes *pre-drafts* for the likely outcomes of that step. A request for
which no pre-draft fits the real outcome *rolls back*. In ordinary mode the target then waits for a *repair*, which is
a new draft for the committed text. In parallel mode it goes on at once, and that request has no draft for one round.
"""
