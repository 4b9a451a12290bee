/* delayed MICROSECONDS GIGABITS COMMAND...: runs it on a host whose TCP packets to itself take that
 * long, at that rate each way. It needs a network namespace of its own, and makes the interface
 * `cable` there. Not every kernel has netem. */
#include <fcntl.h>
#include <linux/if_tun.h>
#include <linux/virtio_net.h>
#include <math.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "common.h"

enum { MOST_PACKETS = 1024, PORTS_AT = sizeof(struct virtio_net_hdr) + sizeof(struct iphdr) };

struct packet {
	double due;
	ssize_t len;
	char bytes[(64 << 10) + 64];
};

static struct way {
	struct packet *packets[MOST_PACKETS];
	size_t first, end;
	double busy_until;
} ways[2];

static double delay, seconds_per_byte;

/* What leaves by it comes back by it. Packets stay whole, as with a card that cuts and joins them. */
static int open_cable(void)
{
	struct ifreq request = {.ifr_name = "cable", .ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
	int cable = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
	if (cable < 0 || ioctl(cable, TUNSETIFF, &request) ||
	    ioctl(cable, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) ||
	    system("set -e; ip address add 10.96.0.1/24 dev cable; ip link set cable txqueuelen 5000 up;"
		   "echo 1 >/proc/sys/net/ipv4/conf/cable/accept_local;"
		   "ip route add 10.96.0.1 dev cable table 96; ip rule add pref 1 iif lo lookup 96;"
		   "ip rule add pref 2 lookup local; ip rule del pref 0"))
		DIE("cannot make the cable");
	return cable;
}

static double due_of(struct way *way)
{
	return way->first < way->end ? way->packets[way->first % MOST_PACKETS]->due : INFINITY;
}

/* False if none is waiting. A full queue drops it. */
static bool take_packet(int cable)
{
	static struct packet *next;
	next = next ?: malloc(sizeof *next);
	if ((next->len = read(cable, next->bytes, sizeof next->bytes)) <= 0)
		return false;
	struct way *way = &ways[memcmp(next->bytes + PORTS_AT, next->bytes + PORTS_AT + 2, 2) > 0];
	if (way->end - way->first < MOST_PACKETS) {
		double start = now();
		way->busy_until = (start > way->busy_until ? start : way->busy_until) + next->len * seconds_per_byte;
		next->due = way->busy_until + delay;
		way->packets[way->end++ % MOST_PACKETS] = next;
		next = NULL;
	}
	return true;
}

static void carry_until_end(int cable, pid_t child)
{
	struct pollfd watched[] = {{cable, POLLIN, 0}, {syscall(SYS_pidfd_open, child, 0), POLLIN, 0}};
	/* The command keeps both cores busy. Without the privilege, the delay is less even. */
	sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1});
	prctl(PR_SET_TIMERSLACK, 1);
	while (!watched[1].revents) {
		struct way *way = &ways[due_of(&ways[1]) < due_of(&ways[0])];
		double left = due_of(way) - now();
		if (left <= 0) {
			struct packet *packet = way->packets[way->first++ % MOST_PACKETS];
			if (write(cable, packet->bytes, packet->len) < 0)
				DIE("cannot deliver a packet");
			free(packet);
		} else if (!take_packet(cable)) {
			ppoll(watched, 2, left < 1 ? &(struct timespec){.tv_nsec = left * 1e9} : NULL, NULL);
		}
	}
}

int main(int argc, char **argv)
{
	if (argc < 4)
		DIE("usage: delayed MICROSECONDS GIGABITS COMMAND...");
	delay = atof(argv[1]) / 1e6;
	seconds_per_byte = 8 / (atof(argv[2]) * 1e9);
	int cable = open_cable(), status;
	pid_t child = fork();
	if (!child) {
		setenv("FI_TCP_IFACE", "cable", 1);
		execvp(argv[3], argv + 3);
		DIE("cannot run %s", argv[3]);
	}
	carry_until_end(cable, child);
	return waitpid(child, &status, 0) == child && !status ? EXIT_SUCCESS : EXIT_FAILURE;
}
