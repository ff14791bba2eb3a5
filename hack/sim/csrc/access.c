/* What the caller may see, going by the device nodes that it may open. */
#include "sim.h"

#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/sysmacros.h>

enum { CONTROL_MINOR = 255 };

/* is_ours keeps the simulation from ever opening a real driver's node. */
static int is_ours(const char *path, const char *major_key, unsigned minor)
{
	struct stat st;
	return !stat(path, &st) && S_ISCHR(st.st_mode) && st.st_rdev == makedev(number("driver", major_key, 0), minor);
}

/* With no kernel driver behind a node, ENXIO means that the device cgroup let the open through. */
static int may_open(const char *path, const char *major_key, unsigned minor, int mode)
{
	return is_ours(path, major_key, minor) && open(path, mode | O_CLOEXEC) < 0 && errno == ENXIO;
}

int has_capability(unsigned minor)
{
	char path[64];

	snprintf(path, sizeof path, "/dev/nvidia-caps/nvidia-cap%u", minor);
	return may_open(path, "caps_major", minor, O_RDONLY);
}

/* lowest_channel returns -1 if the caller can open none. */
int lowest_channel(void)
{
	char path[64];

	for (int channel = 0, count = number("driver", "imex_channels", 0); channel < count; channel++) {
		snprintf(path, sizeof path, "/dev/nvidia-caps-imex-channels/channel%d", channel);
		if (may_open(path, "imex_major", channel, O_RDONLY))
			return channel;
	}
	return -1;
}

int is_privileged(void)
{
	return prctl(PR_CAPBSET_READ, CAP_SYS_ADMIN) == 1;
}

/*
 * A caller that is privileged, or has no /dev/nvidiactl, stands for a process on
 * the node, for which the real library would make the nodes.
 */
int is_confined(void)
{
	return !is_privileged() && is_ours("/dev/nvidiactl", "major", CONTROL_MINOR);
}

int may_open_control(void)
{
	return !is_confined() || may_open("/dev/nvidiactl", "major", CONTROL_MINOR, O_RDWR);
}

int may_monitor(void)
{
	return !is_confined() || has_capability(MONITOR_MINOR);
}

int sees_gpu(const struct card *card)
{
	char path[32];
	struct stat st;

	if (card->detached)
		return 0;
	snprintf(path, sizeof path, "/dev/nvidia%u", card->minor);
	/* Not even an administrator's NVML can replace a node that is a mount. */
	if (!stat(path, &st) && S_ISCHR(st.st_mode) && st.st_rdev == makedev(1, 3))
		return 0;
	return !is_confined() || may_open(path, "major", card->minor, O_RDWR);
}

int sees_partition(const struct card *card, const struct compute_instance *ci)
{
	return ci->serial && (may_monitor() || (has_capability(gi_minor(card, ci->gi)) && has_capability(ci_minor(card, ci))));
}

/* hold_module keeps the module from being unloaded until the result is closed. */
int hold_module(void)
{
	char path[PATH_MAX];

	state_path("handles", path);
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	while (flock(fd, LOCK_SH) && errno == EINTR)
		;
	return fd;
}

/*
 * cuda_uuid names what CUDA gets of a GPU: all of it, or in MIG mode its first visible
 * partition. A list in among narrows the choice. It returns 0 if there is nothing.
 */
int cuda_uuid(int gpu, const char *among, char uuid[UUID_SIZE])
{
	struct card card;

	read_card(gpu, &card);
	if (card.lost || !sees_gpu(&card))
		return 0;
	if (card.mig != 1)
		return text(card.file, "uuid", uuid, UUID_SIZE) && (!among || strstr(among, uuid));
	EACH(ci, card.cis)
		if (sees_partition(&card, ci)) {
			partition_uuid(&card, ci, uuid);
			if (!among || strstr(among, uuid))
				return 1;
		}
	return 0;
}
