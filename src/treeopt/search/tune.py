import os, types, time, collections
O = types.SimpleNamespace(stall=0.05, rule=0, dive=1, climb=0.1, reshrink=0.6, keep_side=0.2, mixed=1.0, mode="auto", verbose=0,
 eps=0.03, noise=0.3, maxitems=3500, maxfill=4000, tries=12, least=0.03, ncl=1000, reuse=2, reach=0.7, hop=2, ncy=1000, effort=50000, cyreuse=10, sources=1000, radius=0.5,
 tau=8.0, lamstep=0.7, margin=0.3, loose=0.05, omega=1.2, h0=1.5, gamma=1.4, passes=20, per=2, first=8, childfirst=2, keep=0.02, cheap=3.0, cstall=0.2, rootstall=0.02, span=1, rootspan=4, known=None, small=1.2,
 vol=0.45, share=0.3, lightest=0.0, bp=0.5, promising=0.9, cdive=0, lanes=0, cpc=0, lnoise=0.3, lns=0.15, lnswork=2.0, head=1.0, power=3, lnssize=0.3)
T = collections.Counter()
def timed(name, f, *a):
    t = time.thread_time(); r = f(*a); T[name] += time.thread_time() - t
    return r
O.mode = os.environ.get("MODE", "auto")
