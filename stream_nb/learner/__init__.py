"""The id rules, which turn a batch into model steps and record updates. No I/O."""
