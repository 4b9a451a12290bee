// Remote reads and writes. See fi_rma(3).

#include <rdma/fabric.h>
#include <rdma/fi_endpoint.h>

@types rma

@forward fi_read fi_ops_rma.read
@forward fi_readv fi_ops_rma.readv
@forward fi_readmsg fi_ops_rma.readmsg
@forward fi_write fi_ops_rma.write
@forward fi_writev fi_ops_rma.writev
@forward fi_writemsg fi_ops_rma.writemsg
@forward fi_writedata fi_ops_rma.writedata
@forward fi_inject_write fi_ops_rma.inject
@forward fi_inject_writedata fi_ops_rma.injectdata
