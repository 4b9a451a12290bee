// Tagged messages. See fi_tagged(3).

#include <rdma/fabric.h>
#include <rdma/fi_endpoint.h>

@types tagged

static inline uint64_t fi_tag_mpi(int tag, uint8_t payload_id) {
  return (uint64_t) payload_id << 32 | (uint32_t) tag;
}

@forward fi_trecv fi_ops_tagged.recv
@forward fi_trecvv fi_ops_tagged.recvv
@forward fi_trecvmsg fi_ops_tagged.recvmsg
@forward fi_tsend fi_ops_tagged.send
@forward fi_tsendv fi_ops_tagged.sendv
@forward fi_tsendmsg fi_ops_tagged.sendmsg
@forward fi_tinject fi_ops_tagged.inject
@forward fi_tsenddata fi_ops_tagged.senddata
@forward fi_tinjectdata fi_ops_tagged.injectdata
