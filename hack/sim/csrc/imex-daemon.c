/* A stand-in for nvidia-imex, written from NVIDIA's guide. An export is a short text, which stands for GPU memory. */
#include "imex.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>

enum { MAX_NODES = 1024, MAX_EXPORTS = 256, SIGNAL_PAUSE_MS = 5000 };

static struct node {
	char name[LINE_SIZE];
	struct sockaddr_storage address; /* Its family is 0 if the name did not resolve. */
} nodes[MAX_NODES];

static struct export {
	serial_t id; /* 0 marks a free one. */
	int owner, channel;
	char text[EXPORT_SIZE];
} exports[MAX_EXPORTS];

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char config[PATH_MAX] = "/etc/nvidia-imex/config.cfg", port[PATH_MAX];
static int node_count, own_node = -1;
static unsigned domain;

#define FAIL(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(1))

static void look_up(const char *name, struct sockaddr_storage *address)
{
	struct addrinfo *found;

	*address = (struct sockaddr_storage){0};
	if (getaddrinfo(name, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found))
		return (void)fprintf(stderr, "Cannot resolve %s\n", name);
	memcpy(address, found->ai_addr, found->ai_addrlen);
	freeaddrinfo(found);
}

static void resolve(void)
{
	pthread_mutex_lock(&mutex);
	for (int i = 0; i < node_count; i++)
		look_up(nodes[i].name, &nodes[i].address);
	pthread_mutex_unlock(&mutex);
}

static void hash(const char *text)
{
	do
		domain = domain * 31 + *text;
	while (*text++);
}

static void read_nodes(void)
{
	char path[PATH_MAX], clique[UUID_SIZE] = "", bytes[16];

	setting(config, "IMEX_NODE_CONFIG_FILE", "/etc/nvidia-imex/nodes_config.cfg", path);
	FILE *file = fopen(path, "re");
	for (; file && node_count < MAX_NODES && fscanf(file, "%255s", nodes[node_count].name) == 1; node_count++) {
		const char *name = nodes[node_count].name;
		if (inet_pton(AF_INET, name, bytes) != 1 && inet_pton(AF_INET6, name, bytes) != 1 && strverscmp(SIM_VERSION, "570.158.01") < 0)
			FAIL("Invalid IP address %s in %s", name, path);
		hash(name);
	}
	if (!node_count)
		FAIL("The node config file %s is missing or empty", path);
	text("gpu0", "clique", clique, sizeof clique);
	hash(clique);
	resolve();
}

/* listen_for_peers finds this node in the nodes file, whose line is its ID. */
static int listen_for_peers(void)
{
	char wanted[PATH_MAX];
	struct sockaddr_storage own;

	setting(config, "BIND_INTERFACE_IP", "", wanted);
	if (*wanted)
		look_up(wanted, &own);
	for (int i = 0; i < node_count; i++) {
		if (*wanted && memcmp(&own, &nodes[i].address, sizeof own))
			continue;
		int fd = socket(nodes[i].address.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
		setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
		if (!bind(fd, (void *)&nodes[i].address, sizeof nodes[i].address) && !listen(fd, 64))
			return own_node = i, fd;
		close(fd);
	}
	FAIL("Cannot listen on port %s of any address in the node config file", port);
}

static int read_export(int channel, serial_t id, char reply[LINE_SIZE])
{
	int status = CUDA_ERROR_INVALID_HANDLE;

	pthread_mutex_lock(&mutex);
	EACH(found, exports)
		if (id && found->id == id && !(status = found->channel == channel ? 0 : CUDA_ERROR_NOT_PERMITTED))
			strcpy(reply, found->text);
	pthread_mutex_unlock(&mutex);
	return status;
}

static int add_export(int owner, int channel, const char *text, char reply[LINE_SIZE])
{
	int status = CUDA_ERROR_SYSTEM_NOT_READY;

	pthread_mutex_lock(&mutex);
	EACH(slot, exports)
		if (status && !slot->id) {
			*slot = (struct export){.id = now(), .owner = owner, .channel = channel};
			snprintf(slot->text, sizeof slot->text, "%s", text);
			status = !snprintf(reply, LINE_SIZE, "%d %llu", own_node, slot->id);
		}
	pthread_mutex_unlock(&mutex);
	return status;
}

static int import(int channel, int node, serial_t id, char reply[LINE_SIZE])
{
	if (node < 0 || node >= node_count)
		return CUDA_ERROR_INVALID_HANDLE;
	pthread_mutex_lock(&mutex);
	struct sockaddr_storage address = nodes[node].address;
	pthread_mutex_unlock(&mutex);
	int peer = socket(address.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0), status = -1;
	for (int i = 0; i < 2; i++)
		setsockopt(peer, SOL_SOCKET, i ? SO_SNDTIMEO : SO_RCVTIMEO, &(struct timeval){.tv_sec = 5}, sizeof(struct timeval));
	if (!connect(peer, (void *)&address, sizeof address))
		status = ask_imex(peer, reply, "read %u %d %llu\n", domain, channel, id);
	close(peer);
	return status < 0 ? CUDA_ERROR_SYSTEM_NOT_READY : status;
}

static void *serve(void *argument)
{
	int connection = (intptr_t)argument, channel, node, start;
	char line[LINE_SIZE];
	unsigned theirs;
	serial_t id;

	while (receive_line(connection, line)) {
		char reply[LINE_SIZE] = "";
		int status = CUDA_ERROR_NOT_SUPPORTED;
		if (!strcmp(line, "status"))
			status = !strcpy(reply, "READY");
		else if (sscanf(line, "export %d %n", &channel, &start) == 1)
			status = add_export(connection, channel, line + start, reply);
		else if (sscanf(line, "import %d %d %llu", &channel, &node, &id) == 3)
			status = import(channel, node, id, reply);
		else if (sscanf(line, "read %u %d %llu", &theirs, &channel, &id) == 3 && theirs == domain)
			status = read_export(channel, id, reply);
		else
			fputs("A peer's node config file or clique differs from this one's\n", stderr);
		dprintf(connection, "%d %s\n", status, reply);
	}
	pthread_mutex_lock(&mutex);
	EACH(slot, exports)
		if (slot->owner == connection)
			slot->id = 0;
	pthread_mutex_unlock(&mutex);
	close(connection);
	return NULL;
}

static void spawn(void *(*run)(void *), intptr_t fd)
{
	pthread_t thread;

	if (fd < 0 || pthread_create(&thread, NULL, run, (void *)fd))
		FAIL("Cannot serve a socket: %m");
	pthread_detach(thread);
}

static void *accept_all(void *listener)
{
	for (;;)
		spawn(serve, accept4((intptr_t)listener, NULL, NULL, SOCK_CLOEXEC));
	return NULL;
}

/* The kernel has one session for a daemon, which takes the capability fabric-imex-mgmt. */
static int open_session(void)
{
	char loaded[32] = "", path[PATH_MAX];

	if (!text("driver", "version", loaded, sizeof loaded) || strcmp(loaded, SIM_VERSION))
		FAIL("IMEX version %s does not match the driver's, %s", SIM_VERSION, loaded);
	if (!getenv(STATE_VARIABLE) && !has_capability(number("driver", "imex_minor", 0)))
		FAIL("Cannot open the capability fabric-imex-mgmt");
	state_path("imex", path);
	if (flock(open(path, O_RDONLY | O_CLOEXEC), LOCK_EX | LOCK_NB))
		FAIL("Failed to allocate the IMEX session: it is in use");
	hold_module();
	state_path(KERNEL_SOCKET, path);
	int fd = unix_socket(path, 1);
	chmod(path, 0666);
	return fd;
}

int main(int argc, char **argv)
{
	char value[PATH_MAX];
	const int handled[] = {SIGUSR1, SIGHUP, SIGPIPE, SIGTERM, SIGINT, SIGQUIT};
	sigset_t signals;

	if (argc == 3 && !strcmp(argv[1], "-c"))
		snprintf(config, sizeof config, "%s", argv[2]);
	else if (argc > 1)
		FAIL("usage: nvidia-imex [-c CONFIG]");
	if (!setting(config, "SERVER_PORT", "50000", port) || !setting(config, "DAEMONIZE", "1", value))
		FAIL("Cannot read the config file %s", config);
	if (atoi(value) && daemon(0, 0))
		return 1;
	sigemptyset(&signals);
	EACH(each, handled)
		sigaddset(&signals, *each);
	sigprocmask(SIG_BLOCK, &signals, NULL);

	int kernel = open_session();
	read_nodes();
	spawn(accept_all, listen_for_peers());
	spawn(accept_all, kernel);
	if (setting(config, "IMEX_CMD_ENABLED", "0", value) && atoi(value) && setting(config, "IMEX_CMD_UNIX_DOMAIN_PATH", "", value) && *value)
		spawn(accept_all, unix_socket(value, 1));
	fprintf(stderr, "Node %d of %d is ready\n", own_node, node_count);

	int signal;
	for (serial_t last = 0; !sigwait(&signals, &signal) && (signal == SIGUSR1 || signal == SIGHUP || signal == SIGPIPE);) {
		if (signal != SIGUSR1)
			continue;
		if (last && now() - last < SIGNAL_PAUSE_MS * 1000000ULL) {
			fputs("Ignoring SIGUSR1, which has come too soon\n", stderr);
			continue;
		}
		last = now();
		resolve();
		fputs("Reconnecting to all nodes\n", stderr);
	}
	return 0;
}
