/* The files in /proc that follow a card's minor and instances. */
#include "sim.h"

#include <ftw.h>

#define PROC "../proc/driver/nvidia"
#define GPU_DIR PROC "/capabilities/gpu%u"
#define GI_DIR GPU_DIR "/mig/gi%u"
#define CI_DIR GI_DIR "/ci%u"

/* After config and monitor, each GPU has room for 15 GPU instances of 8 compute instances. */
unsigned gi_minor(const struct card *card, unsigned gi)
{
	return MONITOR_MINOR + 1 + (card->minor * 15 + gi) * 9;
}

unsigned ci_minor(const struct card *card, const struct compute_instance *ci)
{
	return gi_minor(card, ci->gi) + 1 + ci->id;
}

static int write_access(const char *file, unsigned minor)
{
	char lines[96];
	return write_file(file, lines, snprintf(lines, sizeof lines, "DeviceFileMinor: %u\nDeviceFileMode: 292\nDeviceFileModify: 1\n", minor));
}

static int move_minor(const struct card *was, const struct card *card)
{
	char address[16] = "", file[128], lines[512], from[PATH_MAX], to[PATH_MAX];

	snprintf(file, sizeof file, GPU_DIR, was->minor);
	state_path(file, from);
	snprintf(file, sizeof file, GPU_DIR, card->minor);
	state_path(file, to);
	rename(from, to);

	text(card->file, "pci", address, sizeof address);
	snprintf(file, sizeof file, PROC "/gpus/%s/information", address);
	lines[read_file(file, lines, sizeof lines - 16)] = 0;
	char *last = strstr(lines, "Device Minor:");
	if (!last)
		return NVML_ERROR_UNKNOWN;
	sprintf(last, "Device Minor: \t %u\n", card->minor);
	return write_file(file, lines, strlen(lines));
}

int add_to_proc(const struct card *was, const struct card *card)
{
	char file[128];

	if (was->minor != card->minor)
		TRY(move_minor(was, card));
	for (int i = 0; i < MAX_INSTANCES; i++) {
		const struct gpu_instance *gi = &card->gis[i];
		const struct compute_instance *ci = &card->cis[i];
		if (gi->serial && gi->serial != was->gis[i].serial) {
			snprintf(file, sizeof file, GI_DIR "/access", card->minor, gi->id);
			TRY(write_access(file, gi_minor(card, gi->id)));
		}
		if (ci->serial && ci->serial != was->cis[i].serial) {
			snprintf(file, sizeof file, CI_DIR "/access", card->minor, ci->gi, ci->id);
			TRY(write_access(file, ci_minor(card, ci)));
		}
	}
	return NVML_SUCCESS;
}

static int remove_entry(const char *path, const struct stat *st, int kind, struct FTW *walk)
{
	(void)st, (void)kind, (void)walk;
	return remove(path);
}

static void remove_tree(const char *dir)
{
	char path[PATH_MAX];

	state_path(dir, path);
	nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

void remove_from_proc(const struct card *was, const struct card *card)
{
	char dir[128];

	for (int i = 0; i < MAX_INSTANCES; i++) {
		if (was->cis[i].serial && !card->cis[i].serial) {
			snprintf(dir, sizeof dir, CI_DIR, was->minor, was->cis[i].gi, was->cis[i].id);
			remove_tree(dir);
		}
		if (was->gis[i].serial && !card->gis[i].serial) {
			snprintf(dir, sizeof dir, GI_DIR, was->minor, was->gis[i].id);
			remove_tree(dir);
		}
	}
}
