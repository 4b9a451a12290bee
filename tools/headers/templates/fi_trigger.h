// Triggered operations and deferred work. See fi_trigger(3).

#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

@types trigger
