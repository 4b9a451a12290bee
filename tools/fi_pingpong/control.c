/* The control connection. */

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "pingpong.h"

/* A script may start both sides at once, so the client gives the server five seconds. */
enum { CONNECT_ATTEMPTS = 100, CONNECT_PAUSE_US = 50000 };

static const int on = 1;

static struct addrinfo *resolve(const struct options *options, const char *host, const char *port)
{
    struct addrinfo *found, hints = {
        .ai_flags = AI_PASSIVE | AI_NUMERICSERV,
        .ai_family = options->ipv6 ? AF_INET6 : AF_INET,
        .ai_socktype = SOCK_STREAM,
    };
    int error = getaddrinfo(host, port, &hints, &found);
    if (error)
        fail("no IPv%d address for %s: %s", options->ipv6 ? 6 : 4, host ? host : "this host",
             gai_strerror(error));
    return found;
}

static int open_socket(const struct options *options)
{
    int fd = socket(options->ipv6 ? AF_INET6 : AF_INET, SOCK_STREAM, 0);
    if (fd < 0)
        fail("socket: %s", strerror(errno));
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    if (options->bind_port) {
        struct addrinfo *local = resolve(options, NULL, options->bind_port);
        if (bind(fd, local->ai_addr, local->ai_addrlen))
            fail("cannot use control port %s: %s", options->bind_port, strerror(errno));
        freeaddrinfo(local);
    }
    return fd;
}

static int accept_client(const struct options *options)
{
    int listener = open_socket(options);
    int control = listen(listener, 1) ? -1 : accept(listener, NULL, NULL);
    if (control < 0)
        fail("cannot listen on control port %s: %s", options->bind_port, strerror(errno));
    close(listener);
    return control;
}

static int connect_to_server(const struct options *options)
{
    struct addrinfo *server = resolve(options, options->server, options->server_port);
    for (int attempt = 1;; attempt++) {
        int control = open_socket(options);
        if (!connect(control, server->ai_addr, server->ai_addrlen)) {
            freeaddrinfo(server);
            return control;
        }
        if (errno != ECONNREFUSED || attempt == CONNECT_ATTEMPTS)
            fail("cannot reach the server at %s port %s: %s", options->server,
                 options->server_port, strerror(errno));
        close(control);
        usleep(CONNECT_PAUSE_US);
    }
}

int control_open(const struct options *options)
{
    return options->server ? connect_to_server(options) : accept_client(options);
}

static _Noreturn void fail_without_peer(void)
{
    fail("the other side has gone");
}

void control_send(int control, const void *data, size_t size)
{
    if (send(control, data, size, MSG_NOSIGNAL) != (ssize_t)size)
        fail_without_peer();
}

void control_receive(int control, void *data, size_t size)
{
    if (recv(control, data, size, MSG_WAITALL) != (ssize_t)size)
        fail_without_peer();
}

bool control_is_readable(int control)
{
    char byte;
    ssize_t count = recv(control, &byte, 1, MSG_PEEK | MSG_DONTWAIT);
    if (count == 0 || (count < 0 && errno != EAGAIN))
        fail_without_peer();
    return count > 0;
}

void control_local_host(int control, char *host, size_t size)
{
    struct sockaddr_storage local;
    socklen_t length = sizeof(local);
    if (getsockname(control, (struct sockaddr *)&local, &length) ||
        getnameinfo((struct sockaddr *)&local, length, host, size, NULL, 0, NI_NUMERICHOST))
        fail("the control connection has no address");
}
