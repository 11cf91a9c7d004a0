package integration

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

// helm returns a function that runs Helm, with our post-renderer as its only plugin.
func (e *env) helm() func(args ...string) {
	if _, err := exec.LookPath("helm"); err != nil {
		e.Must(tc.Want(os.Getenv("CI") == "", "CI must have helm on PATH"))
		e.T.Skip("helm is not on PATH")
	}
	home := e.T.TempDir()
	e.Must(os.CopyFS(filepath.Join(home, "plugins", "ours"), os.DirFS(tc.Root(e.T, "deploy", "helm-plugin"))))
	return func(args ...string) {
		e.T.Helper()
		cmd := e.Command("helm", args...)
		cmd.Env = append(cmd.Env, "HOME="+home, "HELM_PLUGINS="+filepath.Join(home, "plugins"), "PATH="+filepath.Dir(string(binary))+":"+os.Getenv("PATH"))
		output, err := cmd.CombinedOutput()
		e.Must(tc.Want(err == nil, "helm %v: %v\n%s", args, err, output))
	}
}

func (e *env) installChart() (helm func(...string), unrestarted func() error) {
	helm = e.helm()
	e.AddNodes("node", 3)
	helm("install", "agent", "testdata/chart")
	e.Eventually(e.has("agent", census{"agent:1": 3}))
	e.run()
	return helm, e.unrestarted("agent")
}

func TestHelmUpgradeWithoutTheDaemonSetKeepsIt(t *testing.T) {
	e := beside(t)
	helm, stays := e.installChart()
	before := e.stored("agent").UID
	e.Apply("kubectl", []byte(e.cli("import")))
	e.rolledOut()
	helm("upgrade", "agent", "testdata/chart", "--set", "daemonSet=false")
	e.quiet()
	e.Must(errors.Join(stays(), equal("the DaemonSet", before, e.stored("agent").UID)))
}

func TestHelmStaysTheSourceThroughThePostRenderer(t *testing.T) {
	e := beside(t)
	helm, stays := e.installChart()
	e.patchAgent("kubectl-annotate", `{"metadata":{"annotations":{"helm.sh/resource-policy":"keep"}}}`)
	helm("upgrade", "agent", "testdata/chart", "--post-renderer", "ds-readiness-controller")
	e.rolledOut()
	e.quiet()
	e.Must(errors.Join(stays(), tc.Err(e.Client.CoreV1().Secrets(tc.Namespace).Get(e.Context, "agent-key", metav1.GetOptions{}))))

	helm("upgrade", "agent", "testdata/chart", "--post-renderer", "ds-readiness-controller", "--set", "tag=2")
	e.rolledOut()
	e.Must(e.has("agent", census{"agent:2": 3})())
}
