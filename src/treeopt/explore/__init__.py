"""Many related solves of one problem: alternatives, contexts, profiles, fronts and so on."""
