/*
 * vfio-check GROUP ADDRESS opens a PCI device as QEMU does, and prints the IDs in its config space.
 * With a third argument it then keeps the device for so many seconds.
 */
#include <fcntl.h>
#include <linux/vfio.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

static int must(int result, const char *what)
{
	if (result < 0) {
		perror(what);
		exit(1);
	}
	return result;
}

int main(int argc, char **argv)
{
	struct vfio_region_info config = {.argsz = sizeof config, .index = VFIO_PCI_CONFIG_REGION_INDEX};
	unsigned short ids[2];

	if (argc < 3)
		return 2;
	int container = must(open("/dev/vfio/vfio", O_RDWR), "open the API device");
	int group = must(open(argv[1], O_RDWR), "open the group");
	must(ioctl(group, VFIO_GROUP_SET_CONTAINER, &container), "attach the group");
	must(ioctl(container, VFIO_SET_IOMMU, VFIO_TYPE1_IOMMU), "set the IOMMU");
	int device = must(ioctl(group, VFIO_GROUP_GET_DEVICE_FD, argv[2]), "get the device");
	must(ioctl(device, VFIO_DEVICE_GET_REGION_INFO, &config), "find the config space");
	must(pread(device, ids, sizeof ids, config.offset), "read the config space");
	printf("%04x:%04x\n", ids[0], ids[1]);
	fflush(stdout);
	return argc > 3 ? sleep(atoi(argv[3])) : 0;
}
