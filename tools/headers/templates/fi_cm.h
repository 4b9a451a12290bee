// Names and connections. See fi_cm(3).

#include <rdma/fi_endpoint.h>

@types cm

// A passive endpoint keeps its table at the same offset as an active one.
static inline int fi_setname(fid_t fid, void *addr, size_t addrlen) {
  return ((struct fid_ep *) fid)->cm->setname(fid, addr, addrlen);
}

static inline int fi_getname(fid_t fid, void *addr, size_t *addrlen) {
  return ((struct fid_ep *) fid)->cm->getname(fid, addr, addrlen);
}

@forward fi_getpeer fi_ops_cm.getpeer
@forward fi_listen fi_ops_cm.listen
@forward fi_connect fi_ops_cm.connect
@forward fi_accept fi_ops_cm.accept
@forward fi_reject fi_ops_cm.reject
@forward fi_shutdown fi_ops_cm.shutdown
@forward fi_join fi_ops_cm.join optional

static inline fi_addr_t fi_mc_addr(struct fid_mc *mc) {
  return mc->fi_addr;
}
