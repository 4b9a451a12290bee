/* A fabric and a domain with no endpoint, and what the tests of their objects share. */
#pragma once

#include "test.h"

#include <poll.h>
#include <pthread.h>

#define BAD_FLAG (1ULL << 33)

struct place {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
};

static inline struct place open_place(const struct node_spec *spec)
{
	struct place place;
	struct fi_info *hints = hints_for(spec);
	OK(fi_getinfo(spec->version ? spec->version : fi_version(), NULL, NULL, 0, hints, &place.info));
	fi_freeinfo(hints);
	OK(fi_fabric(place.info->fabric_attr, &place.fabric, NULL));
	OK(fi_domain(place.fabric, place.info, &place.domain, NULL));
	return place;
}
#define OPEN_PLACE(...) open_place(&(struct node_spec){__VA_ARGS__})

/* Also checks that everything opened in it has let go. */
static inline void close_place(struct place place)
{
	OK(fi_close(&place.domain->fid));
	OK(fi_close(&place.fabric->fid));
	fi_freeinfo(place.info);
}

/* OPEN(cq, domain, .format = ...) opens an av, cq, cntr or eq with these attributes. */
#define OPEN(kind, parent, ...) \
	({ \
		struct fid_##kind *opened_; \
		OK(fi_##kind##_open(parent, &(struct fi_##kind##_attr){__VA_ARGS__}, &opened_, NULL)); \
		opened_; \
	})
/* What such a call returns when it is expected to fail. */
#define TRY_OPEN(kind, parent, ...) \
	fi_##kind##_open(parent, &(struct fi_##kind##_attr){__VA_ARGS__}, \
			 &(struct fid_##kind *){NULL}, NULL)
#define CLOSE(object) OK(fi_close(&(object)->fid))

static inline int wait_fd_of(struct fid *object)
{
	int fd = -1;
	OK(fi_control(object, FI_GETWAIT, &fd));
	return fd;
}

static inline bool is_readable(int fd, double seconds)
{
	return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, (int)(seconds * 1000)) == 1;
}

static inline pthread_t start_thread(void *(*body)(void *), void *argument)
{
	pthread_t thread;
	OK(pthread_create(&thread, NULL, body, argument));
	return thread;
}

static inline intptr_t join_thread(pthread_t thread)
{
	void *result;
	OK(pthread_join(thread, &result));
	return (intptr_t)result;
}

/* A timeout in milliseconds that only a lost wake-up reaches. */
static inline int long_timeout(void)
{
	return (int)(scaled(WAIT_SECONDS) * 1000);
}
