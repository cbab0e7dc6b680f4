import os, types
O = types.SimpleNamespace(stall=0.05, sharp=3.0, rule=0, dive=1, climb=0.1, reshrink=0.6, pc=1, keep_side=0.2, mixed=1.0, mode="auto", verbose=0,
 eps=0.01, noise=0.02, maxitems=6000, maxfill=4000, tries=4, least=0.03, ncl=1000, reuse=2, reach=0.7, hop=2, ncy=1000, effort=300000, cyreuse=2,
 tau=1.0, margin=0.3, loose=0.3, omega=1.0, h0=1.5, gamma=1.0, passes=20, per=3, keep=0.02, cheap=3.0, cstall=0.05, rootstall=0.01, span=2, rootspan=8, cands=8, sb=2, known=None, rootonly=0, small=0, br=1)
