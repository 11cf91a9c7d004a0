//go:build e2e

// Package e2e runs the chart's image on a real kubelet, beside released control
// plane binaries. hack/e2e.sh gives it the namespaces that it needs.
package e2e

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/util/cert"

	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

const address = "10.0.0.1"

type cluster struct {
	*testing.T
	dir string
}

func (c *cluster) write(path, content string) string {
	c.Helper()
	if !filepath.IsAbs(path) {
		path = filepath.Join(c.dir, path)
	}
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644)); err != nil {
		c.Fatal(err)
	}
	return path
}

// try runs a shell command, as a user would type it.
func (c *cluster) try(command string) (string, error) {
	output, err := exec.CommandContext(c.Context(), "bash", "-o", "pipefail", "-c", command).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s", command, err, output)
	}
	return strings.TrimSpace(string(output)), err
}

func (c *cluster) run(command string) string {
	c.Helper()
	output, err := c.try(command)
	if err != nil {
		c.Fatal(err)
	}
	return output
}

// await repeats a command until it succeeds with some text in its output.
func (c *cluster) await(command, text string) {
	c.Helper()
	tc.Within(c, 2*time.Minute, func() error {
		output, err := c.try(command)
		return errors.Join(err, tc.Want(strings.Contains(output, text), "%s: %q is not in:\n%s", command, text, output))
	})
}

// daemon ends with the test's process namespace.
func (c *cluster) daemon(program string, args ...string) {
	c.Helper()
	log, err := os.Create(filepath.Join(c.dir, program+".log"))
	if err != nil {
		c.Fatal(err)
	}
	cmd := exec.CommandContext(c.Context(), program, args...)
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Start(); err != nil {
		c.Fatal(err)
	}
	c.Cleanup(func() {
		_ = cmd.Wait() // it has been killed
		if text, _ := os.ReadFile(log.Name()); c.Failed() {
			c.Logf("the end of %s's log:\n%s", program, text[max(0, len(text)-3000):])
		}
	})
}

// serve answers HTTP requests until the test ends.
func (c *cluster) serve(address string, handler http.Handler) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		c.Fatal(err)
	}
	server := &http.Server{Handler: handler}
	go func() { _ = server.Serve(listener) }()
	c.Cleanup(func() { _ = server.Close() })
}

func startCluster(t *testing.T) *cluster {
	if os.Getppid() != 1 {
		t.Fatal("run this by `make e2e`, which keeps the kubelet away from this machine")
	}
	c := &cluster{T: t, dir: t.TempDir()}
	tc.StartEtcd(t)
	certificate, key, err := cert.GenerateSelfSignedCertKey(address, []net.IP{net.ParseIP(address)}, nil)
	if err != nil {
		t.Fatal(err)
	}
	certFile, keyFile, token := c.write("tls.crt", string(certificate)), c.write("tls.key", string(key)), rand.Text()
	kubeconfig := c.write("kubeconfig", fmt.Sprintf(`apiVersion: v1
kind: Config
current-context: e2e
clusters: [{name: e2e, cluster: {server: "https://%s", certificate-authority: %q}}]
users: [{name: e2e, user: {token: %q}}]
contexts: [{name: e2e, context: {cluster: e2e, user: e2e, namespace: datadog}}]
`, address, certFile, token))
	t.Setenv("KUBECONFIG", kubeconfig)
	t.Setenv("HOME", c.dir)
	t.Setenv("NO_PROXY", "*")
	t.Setenv("PATH", tc.Root(t, "dist")+":"+os.Getenv("PATH"))

	c.daemon("kube-apiserver", "--etcd-servers="+os.Getenv("KUBE_INTEGRATION_ETCD_URL"), "--secure-port=443", "--advertise-address="+address,
		"--service-cluster-ip-range=10.0.0.0/24", "--tls-cert-file="+certFile, "--tls-private-key-file="+keyFile, "--authorization-mode=RBAC", "--allow-privileged",
		"--token-auth-file="+c.write("tokens.csv", token+",admin,admin,system:masters\n"),
		"--service-account-issuer=https://"+address, "--service-account-key-file="+keyFile, "--service-account-signing-key-file="+keyFile)
	// Only pre-pull pods need a network, and they talk to nobody.
	c.write("/run/cni/10-pods.conflist", `{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}}]}`)
	c.daemon("containerd", "--config=testdata/containerd.toml")
	for _, archive := range []string{"fixture.tar", "image.tar"} {
		c.await("ctr -n k8s.io images import "+tc.Root(t, "dist", archive), "")
	}
	c.await("kubectl get --raw /readyz", "ok")
	c.daemon("kube-controller-manager", "--kubeconfig="+kubeconfig, "--secure-port=0", "--root-ca-file="+certFile, "--flex-volume-plugin-dir=/run/flex")
	c.daemon("kube-scheduler", "--kubeconfig="+kubeconfig, "--secure-port=0")
	c.write("/run/signals/none", "")
	c.daemon("kubelet", "--kubeconfig="+kubeconfig, "--config=testdata/kubelet.yaml", "--hostname-override=node", "--node-ip="+address, "--volume-plugin-dir=/run/flex")
	c.await("kubectl wait node/node --for=condition=Ready --timeout=5s", "")
	return c
}
