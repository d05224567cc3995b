# The settings of `nodeplug run`. Each key is the name of a flag: see `man nodeplug-run`.
# After an edit, run `systemctl restart nodeplug`. Running containers keep their volumes.

# The StorageClasses, and the Secrets that they name. Changes to those files need no restart.
classes: /etc/nodeplug/classes

# The sockets of the CSI drivers that run without a registrar. A driver may start after the host.
#csi-endpoint:
#  - /run/csi/hostpath.sock

# The controller sockets of the drivers whose controller is a separate process.
#csi-controller:
#  hostpath.csi.k8s.io: /run/csi/hostpath-controller.sock

# How long a container's start may wait for a driver or its storage. Keep this at least 10 s below the engine's timeout,
# which is 2 minutes for Docker, and volume_plugin_timeout for Podman.
#engine-mount-wait: 110s

# More sockets for Docker and Podman, besides /run/docker/plugins/nodeplug.sock, which nodeplug.socket provides.
#serve-volumes:
#  - /run/nodeplug/volumes.sock

# The directory in which to write a CDI device for each allocation of a device plugin's devices.
#cdi-dir: /run/cdi

# The address at which to serve /metrics, /healthz and /readyz.
#metrics-address: 127.0.0.1:9810

# One of error, warn, info, debug and trace.
#log-level: info

# Also serve the sample plugins, to try nodeplug without a real driver.
#with-samples: true
