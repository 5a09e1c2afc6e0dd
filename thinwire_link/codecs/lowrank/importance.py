import os, numpy as np
P,Q,CAP=(float(os.environ.get(k,d)) for k,d in (("IP",1),("IQ",0),("ICAP",256)))
def sq(a): return float(np.einsum("i,i",a.ravel(),a.ravel()))
def of_blocks(blocks, base, change):
    if not base or not (P or Q): return [1.0]*len(blocks)
    w=np.array([(sum(sq(change[p]) for p in b.places)+1e-30)**(-P/2)*b.size**(-Q/2) for b in blocks])
    return list(np.minimum(w/w.min(),CAP))
