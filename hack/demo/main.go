// Command demo shows the controller at work on a control plane of its own, and
// exits with 0 only if all that it tells of has happened.
package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

const (
	agent1 = "example.com/agent:1"
	agent2 = "example.com/agent:2"
	broken = "example.com/agent:3-broken"
)

type demo struct {
	*tc.Cluster
	binary tc.Binary
	files  map[string]string
	shown  string
}

func main() {
	keep := flag.Bool("keep", false, "stay up at the end")
	flag.Parse()
	tc.Main(func(p *tc.Program) {
		say("Starting etcd, an apiserver, the scheduler and the built-in DaemonSet controller on loopback.")
		tc.StartEtcd(p)
		d := &demo{binary: tc.Build(p), Cluster: tc.Start(p, tc.Options{Builtin: true}), files: map[string]string{}}
		d.install()
		d.nodesJoin()
		d.surgePastATaint()
		d.brokenRelease()
		d.gpuPool()
		d.zoneByZone()
		d.failingCheck()
		if d.Promises.Check(); p.Failed() {
			return
		}
		say("Done, and no promise was broken.")
		if *keep {
			d.stay()
		}
	})
}

func say(text string) { fmt.Printf("\n== %s\n", text) }

func (d *demo) install() {
	for _, name := range []string{"agent.yaml", "csi.yaml", "config.yaml"} {
		text, err := os.ReadFile(tc.Root(d.T, "examples", name))
		d.Must(err)
		d.files[name] = string(text)
	}
	d.ConfigureFiles(d.files)
	d.Run(d.binary).WaitReady()
	d.Kubelets.Script(func(pod *corev1.Pod, conduct *tc.Conduct) {
		conduct.Start = time.Second
		if pod.Labels["app"] == "csi" {
			conduct.Start = 2 * time.Second
		}
	})
	d.run("rollout", "status")
}

func (d *demo) edit(file, old, text string) {
	d.Must(tc.Want(strings.Contains(d.files[file], old), "examples/%s no longer has %q", file, old))
	d.files[file] = strings.Replace(d.files[file], old, text, 1)
}

func (d *demo) nodesJoin() {
	say("Four nodes join with the gate. Each opens when both of its pods are Ready.")
	d.AddNode("gpu-1", tc.Gated, tc.Tainted(corev1.Taint{Key: "example.com/gpu", Effect: corev1.TaintEffectNoSchedule}))
	d.AddNodes("node", 3, tc.Gated)
	d.showUntil(d.open(4))
}

func (d *demo) surgePastATaint() {
	say("Agent 2 no longer tolerates gpu-1's taint. The surge passes that node, and the others never lack an Agent.")
	d.Promises.Excuse("gpu-1")
	d.edit("agent.yaml", agent1, agent2)
	d.edit("agent.yaml", "      tolerations:\n        - {key: example.com/gpu, operator: Exists}\n", "")
	d.ConfigureFiles(d.files)
	d.showUntil(d.agents(3, 3))
	d.run("rollout", "status")
}

func (d *demo) brokenRelease() {
	say("Agent 3 crashes. It stops at its canary, and a node that joins meanwhile opens on Agent 2.")
	d.edit("agent.yaml", agent2, broken)
	d.ConfigureFiles(d.files)
	d.showUntil(d.agents(3, 4))
	d.AddNode("node-4", tc.Gated)
	d.showUntil(d.open(5))

	say("A node that the Agent does not tolerate stays gated, and says why.")
	d.AddNode("gpu-2", tc.Gated, tc.Tainted(corev1.Taint{Key: "example.com/gpu", Effect: corev1.TaintEffectNoSchedule}))
	d.Eventually(d.failsOneCheck("gpu-2", "UntoleratedTaint"))
	d.run("status")
	d.run("explain", "gpu-2")

	say("The release would be rolled back at its deadline. This does it now.")
	d.run("rollout", "abort")
	d.showUntil(d.agents(4, 4))
}

func (d *demo) gpuPool() {
	say("A rule makes the GPU pool wait for another team's device plugin too. A general node does not wait for it.")
	d.AddNamespace("gpu")
	d.GrantRead("gpu")
	d.AddForeign("gpu", tc.DaemonSet("device-plugin", "example.com/device-plugin:1", tc.ToleratesGate, func(ds *appsv1.DaemonSet) {
		ds.Spec.Template.Spec.NodeSelector = map[string]string{"pool": "gpu"}
	}))
	d.Kubelets.Script(func(pod *corev1.Pod, conduct *tc.Conduct) {
		if pod.Namespace == "gpu" {
			conduct.Fate = tc.NotReady
		}
	})
	d.edit("agent.yaml", broken, agent2)
	d.edit("config.yaml", "gate:\n", "gate:\n  rules:\n    - {nodes: pool=gpu, daemonSets: [gpu/device-plugin]}\n")
	d.ConfigureFiles(d.files)
	d.run("rollout", "status")
	d.AddNode("gpu-3", tc.Gated, tc.Labelled("pool", "gpu"))
	d.AddNode("node-5", tc.Gated)
	d.showUntil(func() error { return errors.Join(d.failsOneCheck("gpu-3", "PodNotReady")(), d.opened("node-5")()) })
	d.run("explain", "gpu-3")

	say("The device plugin turns Ready, and the node opens.")
	d.Kubelets.Script(nil)
	d.showUntil(d.opened("gpu-3"))
}

func (d *demo) failsOneCheck(node, reason string) func() error {
	return func() error {
		text, err := d.Command(d.binary, "explain", node).Output()
		return errors.Join(err, tc.Want(strings.Contains(string(text), "("+reason+")") && strings.Count(string(text), "FAIL") == 1, "explain says:\n%s", text))
	}
}

func (d *demo) opened(name string) func() error {
	return func() error {
		open := slices.ContainsFunc(d.CachedNodes(), func(node *corev1.Node) bool { return node.Name == name && !tc.IsGated(node) })
		return tc.Want(open, "%s is gated", name)
	}
}

func (d *demo) open(nodes int) func() error {
	return func() error {
		gated, all := d.CountGated()
		return tc.Want(gated == 0 && all == nodes, "%d of %d nodes are gated", gated, all)
	}
}

func (d *demo) agents(proven, total int) func() error {
	return func() error {
		serving, all := d.Serving("agent", agent2)
		return tc.Want(serving == proven && all == total, "%d of %d Agent pods serve %s", serving, all, agent2)
	}
}

func (d *demo) run(args ...string) {
	fmt.Printf("\n$ ds-readiness-controller %s\n", strings.Join(args, " "))
	cmd := d.Command(d.binary, args...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	d.Must(cmd.Run())
}

// showUntil prints the nodes about once a second, if they have changed.
func (d *demo) showUntil(done func() error) {
	last := time.Now().Add(-500 * time.Millisecond)
	d.Eventually(func() error {
		err := done()
		if table := d.table(); table != d.shown && (err == nil || time.Since(last) > time.Second) {
			fmt.Print("\n", table)
			d.shown, last = table, time.Now()
		}
		return err
	})
}

func (d *demo) table() string {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 3, ' ', 0)
	fmt.Fprintln(w, "NODE\tGATE\tCSI\tAGENT")
	nodes := d.CachedNodes()
	slices.SortFunc(nodes, func(a, b *corev1.Node) int { return strings.Compare(a.Name, b.Name) })
	for _, node := range nodes {
		gate := "open"
		if tc.IsGated(node) {
			gate = "closed"
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\n", node.Name, gate, d.cell("csi", node.Name), d.cell("agent", node.Name))
	}
	d.Must(w.Flush())
	return text.String()
}

func (d *demo) cell(app, node string) string {
	var pods []string
	for _, pod := range d.CachedPods(app) {
		if tc.NodeOf(pod) != node {
			continue
		}
		state := "not Ready"
		if tc.Serves(pod) {
			state = "Ready"
		} else if pod.DeletionTimestamp != nil {
			state = "stopping"
		}
		pods = append(pods, strings.TrimPrefix(tc.Image(pod), "example.com/")+" "+state)
	}
	slices.Sort(pods)
	return cmp.Or(strings.Join(pods, ", "), "-")
}

// stay plays the kubelet of the nodes that the user creates, until interrupted.
func (d *demo) stay() {
	fmt.Printf(`
The cluster stays up until you press Ctrl-C. In another terminal:

  export KUBECONFIG=%s PATH=%s:$PATH
  ds-readiness-controller status --watch
  kubectl edit configmap ds-readiness-controller    # an image with "broken" in its name crashes
  echo '{"apiVersion":"v1","kind":"Node","metadata":{"name":"mine"},"spec":{"taints":[{"key":%q,"effect":"NoSchedule"}]}}' | kubectl create -f -
`, d.Kubeconfig(d.Admin()), filepath.Dir(string(d.binary)), tc.Gate.Key)
	for range time.Tick(200 * time.Millisecond) {
		for _, node := range d.CachedNodes() {
			// What the user does is no broken promise.
			if d.Promises.Excuse(node.Name); len(node.Status.Conditions) == 0 {
				d.ChangeNodeStatus(node.Name, tc.Healthy)
				d.ChangeNode(node.Name, tc.Untainted(corev1.TaintNodeNotReady))
			}
		}
	}
}
