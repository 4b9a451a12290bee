// Address sets and collective operations. See fi_av_set(3) and fi_collective(3).

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>

@types collective

@forward fi_av_set fi_ops_av.av_set optional
@forward fi_av_set_union fi_ops_av_set.set_union
@forward fi_av_set_intersect fi_ops_av_set.intersect
@forward fi_av_set_diff fi_ops_av_set.diff
@forward fi_av_set_insert fi_ops_av_set.insert
@forward fi_av_set_remove fi_ops_av_set.remove
@forward fi_av_set_addr fi_ops_av_set.addr

static inline int fi_join_collective(struct fid_ep *ep, fi_addr_t coll_addr, const struct fid_av_set *set, uint64_t flags, struct fid_mc **mc, void *context) {
  struct fi_collective_addr addr = {set, coll_addr};
  return fi_join(ep, &addr, flags | FI_COLLECTIVE, mc, context);
}

@forward fi_query_collective fi_ops_domain.query_collective optional
@forward fi_barrier fi_ops_collective.barrier
@forward fi_broadcast fi_ops_collective.broadcast
@forward fi_alltoall fi_ops_collective.alltoall
@forward fi_allreduce fi_ops_collective.allreduce
@forward fi_allgather fi_ops_collective.allgather
@forward fi_reduce_scatter fi_ops_collective.reduce_scatter
@forward fi_reduce fi_ops_collective.reduce
@forward fi_scatter fi_ops_collective.scatter
@forward fi_gather fi_ops_collective.gather

static inline ssize_t fi_barrier2(struct fid_ep *ep, fi_addr_t coll_addr, uint64_t flags, void *context) {
  if (!flags)
    return fi_barrier(ep, coll_addr, context);
  if (!FI_CHECK_OP(ep->collective, struct fi_ops_collective, barrier2))
    return -FI_ENOSYS;
  return ep->collective->barrier2(ep, coll_addr, flags, context);
}
