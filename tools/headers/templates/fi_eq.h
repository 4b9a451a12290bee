// Event queues, completion queues, counters and waiting. See fi_eq(3), fi_cq(3) and fi_cntr(3).

#include <pthread.h>

#include <rdma/fabric.h>

struct pollfd;
@types eq

@forward fi_trywait fi_ops_fabric.trywait
@forward fi_eq_open fi_ops_fabric.eq_open
@forward fi_wait fi_ops_wait.wait
@forward fi_poll fi_ops_poll.poll
@forward fi_poll_add fi_ops_poll.poll_add
@forward fi_poll_del fi_ops_poll.poll_del

@forward fi_eq_read fi_ops_eq.read
@forward fi_eq_readerr fi_ops_eq.readerr
@forward fi_eq_write fi_ops_eq.write
@forward fi_eq_sread fi_ops_eq.sread
@forward fi_eq_strerror fi_ops_eq.strerror

@forward fi_cq_read fi_ops_cq.read
@forward fi_cq_readfrom fi_ops_cq.readfrom
@forward fi_cq_readerr fi_ops_cq.readerr
@forward fi_cq_sread fi_ops_cq.sread
@forward fi_cq_sreadfrom fi_ops_cq.sreadfrom
@forward fi_cq_signal fi_ops_cq.signal
@forward fi_cq_strerror fi_ops_cq.strerror

@forward fi_cntr_read fi_ops_cntr.read
@forward fi_cntr_readerr fi_ops_cntr.readerr
@forward fi_cntr_add fi_ops_cntr.add
@forward fi_cntr_adderr fi_ops_cntr.adderr
@forward fi_cntr_set fi_ops_cntr.set
@forward fi_cntr_seterr fi_ops_cntr.seterr
@forward fi_cntr_wait fi_ops_cntr.wait
