// Atomic operations. See fi_atomic(3).

#include <rdma/fabric.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

@types atomic

@forward fi_atomic fi_ops_atomic.write
@forward fi_fetch_atomic fi_ops_atomic.readwrite
@forward fi_compare_atomic fi_ops_atomic.compwrite
@forward fi_atomicv fi_ops_atomic.writev
@forward fi_fetch_atomicv fi_ops_atomic.readwritev
@forward fi_compare_atomicv fi_ops_atomic.compwritev
@forward fi_atomicmsg fi_ops_atomic.writemsg
@forward fi_fetch_atomicmsg fi_ops_atomic.readwritemsg
@forward fi_compare_atomicmsg fi_ops_atomic.compwritemsg
@forward fi_atomicvalid fi_ops_atomic.writevalid
@forward fi_fetch_atomicvalid fi_ops_atomic.readwritevalid
@forward fi_compare_atomicvalid fi_ops_atomic.compwritevalid
@forward fi_inject_atomic fi_ops_atomic.inject
@forward fi_query_atomic fi_ops_domain.query_atomic optional
