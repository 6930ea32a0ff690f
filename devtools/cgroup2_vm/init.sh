#!/bin/busybox sh
# The guest's first process. The kernel passes JOB, a folder on the host that holds the script.
/bin/busybox --install -s /bin
for module in /modules/*.ko; do insmod "$module"; done

mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
cp "/host$JOB/script" /script
mount -t devtmpfs devtmpfs /host/dev
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t cgroup2 -o nsdelegate cgroup2 /host/sys/fs/cgroup
mkdir /host/dev/shm
mount -t tmpfs tmpfs /host/dev/shm
mount -t tmpfs tmpfs /host/run
ln -s /proc/self/fd /host/dev/fd
cp /script /host/run/script
ip link set lo up

# Three serial ports keep the kernel's messages, the script's output and its status apart.
stty -F /host/dev/ttyS1 raw
env -i HOME=/run TMPDIR=/run LANG=C.UTF-8 PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin \
  /bin/chroot /host /bin/sh /run/script </host/dev/null >/host/dev/ttyS1 2>&1
echo $? >/host/dev/ttyS2
# Changing a port's settings waits for its output to be sent, even if a stray process still has it open.
stty -F /host/dev/ttyS1 raw
poweroff -f
