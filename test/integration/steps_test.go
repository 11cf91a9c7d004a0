package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/testprometheus"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

func (e *env) addZones(size int, zones ...string) {
	for _, zone := range zones {
		e.AddNodes(zone, size, tc.Labelled("zone", zone))
	}
}

// serves checks which nodes have a Ready Agent with an image.
func (e *env) serves(image string, want ...string) func() error {
	return func() error {
		var got []string
		for _, pod := range e.pods("agent") {
			if tc.Image(&pod) == image && tc.Serves(&pod) {
				got = append(got, tc.NodeOf(&pod))
			}
		}
		slices.Sort(got)
		return equal("nodes with "+image, want, got)
	}
}

// agentStatus is the Agent's entry in `status -o json`, with the field names that scripts rely on.
type agentStatus struct {
	Revision, WaitingFor string
	Step                 struct {
		Name            string
		Nodes           []string
		Updated, Wanted int
		SoakEnds        time.Time
	}
	Checks []struct{ Name, Result string }
}

func (e *env) agentStatus() agentStatus {
	e.T.Helper()
	var status struct{ Rollouts []agentStatus }
	e.Must(json.Unmarshal([]byte(e.cli("status", "-o", "json")), &status))
	return status.Rollouts[0]
}

func TestZoneByZoneWithApprovals(t *testing.T) {
	const settings = "rollout: {steps: [{by: zone, soak: 1s, approve: true}]}"
	for name, strategy := range map[string]tc.Edit{"surge": tc.MaxSurge("2"), "replace": tc.MaxUnavailable("2")} {
		t.Run(name, func(t *testing.T) {
			both(t, func(e *env) {
				e.addZones(2, "b", "c")
				e.roll(settings, agent("1", strategy))
				e.fails("nothing to approve: no release", "rollout", "approve")
				e.Configure(settings, agent("2", strategy))
				e.condition(daemon.RolloutWaiting, "True Approval", "--step 1/b")
				status := e.agentStatus()
				e.Must(errors.Join(e.serves("agent:2", "b-1", "b-2")(), equal("the step", "1/b [b-1 b-2] 2 2 Approval",
					fmt.Sprint(status.Step.Name, " ", status.Step.Nodes, " ", status.Step.Updated, " ", status.Step.Wanted, " ", status.WaitingFor))))
				e.Eventually(e.metric(2, "dsreadiness_rollout_step_nodes", "1/b", "updated"))
				e.Eventually(e.metric(1, "dsreadiness_rollout_waiting", "Approval"))

				// A node that joins gets the proven revision, and its zone is next.
				e.restart()
				e.AddNode("a-1", tc.Gated, tc.Labelled("zone", "a"))
				e.opens("a-1")
				e.Must(e.serves("agent:1", "a-1", "c-1", "c-2")())
				e.fails("is revision "+status.Revision+", and not older", "rollout", "approve", "--revision", "older")
				e.fails("it is empty", "rollout", "approve", "--revision", "")
				approve := []string{"rollout", "approve", "--revision", status.Revision, "--step", "1/b"}
				// Two people send it at once.
				other := e.begin(approve...)
				e.cli(approve...)
				e.Must(tc.Err(other.wait()))
				e.condition(daemon.RolloutWaiting, "True Approval", "--step 1/a")
				e.Must(errors.Join(contains(e.cli(approve...), "already past step 1/b"), e.serves("agent:1", "c-1", "c-2")()))
				e.cli("rollout", "approve")
				e.condition(daemon.RolledOut, "False AwaitingApproval", "--step 1/c")
				e.Must(equal("the stored image", "agent:1", e.stored("agent").Spec.Template.Spec.Containers[0].Image))
				e.cli("rollout", "approve")
				e.rolledOut()
				e.Eventually(func() error {
					_, err := e.controller.Metric("dsreadiness_rollout_step_nodes")
					return contains(fmt.Sprint(err), "there is no metric")
				})
				e.Eventually(func() error { return equal("approvals", 3, e.event("StepApproved")) })
				e.quiet()
			})
		})
	}
}

const oneStep = "rollout: {steps: [{nodes: 100%, approve: true}]}"

func neverAvailable(ds *appsv1.DaemonSet) { ds.Spec.MinReadySeconds = 3600 }

// holdARollback aborts agent:2 once three nodes have it. A long minReadySeconds holds the rollback at its first node.
func (e *env) holdARollback() {
	e.T.Helper()
	e.AddNodes("node", 3)
	e.roll(oneStep, agent("1"))
	e.Configure(oneStep, agent("2"))
	e.condition(daemon.RolledOut, "False AwaitingApproval")
	e.Configure(oneStep, agent("2", neverAvailable))
	e.condition(daemon.RolledOut, "False AwaitingApproval", "available on 0 of 3")
	e.cli("rollout", "abort")
}

func TestAFixWaitsForTheRollbackBeforeIt(t *testing.T) {
	e := beside(t)
	e.holdARollback()
	e.Configure(oneStep, agent("3", neverAvailable))
	e.condition(daemon.RolledOut, "False RollingBack", "new template waits for this rollback")
	for _, verb := range []string{"promote", "retry", "undo"} {
		e.fails("waits for a rollback", "rollout", verb)
	}
	e.timesOut("waiting for a rollback")
	e.restart()
	e.Configure(oneStep, agent("3"))
	e.Eventually(e.has("agent", census{"agent:3": 3}))
	e.condition(daemon.RolledOut, "False AwaitingApproval")
}

func TestARealPrometheusPassesOneReleaseAndStopsAnother(t *testing.T) {
	e := beside(t)
	url := testprometheus.Start(t, func() (text string) {
		for _, pod := range e.CachedPods("agent") {
			if tc.Serves(pod) {
				text += fmt.Sprintf("agent_errors{node=%q,pod=%q,revision=%q} %d\n", tc.NodeOf(pod), pod.Name, pod.Labels[names.Revision], strings.Count(tc.Image(pod), "leaky"))
			}
		}
		return text
	})
	settings := fmt.Sprintf(`
rollout:
  steps: [{by: zone}]
  checks:
    - name: errors
      interval: 1s
      prometheus:
        url: %s
        query: agent_errors{node=~"$nodes", revision="$revision"} > 0
        expect: agent_errors{pod=~"$pods", revision="$revision"} == 0
`, url)
	e.addZones(2, "a", "b")
	e.roll(settings, agent("1"))
	e.roll(settings, agent("2"))
	e.event("CheckPassed", "check errors passes")

	e.Promises.Faulty("agent:leaky")
	untouched := e.Promises.Tally("agent").Deleted
	e.Configure(settings, agent("leaky"))
	e.fails("failed the check errors on its canary: the query returns 1 series, such as agent_errors{", "rollout", "status", "--timeout", tc.Patience.String())
	e.condition(daemon.RolledOut, "RolledBack")
	e.Eventually(e.has("agent", census{"agent:2": 4}))
	e.Must(errors.Join(contains(e.cli("status"), "check errors: Fail for"), e.metric(1, "dsreadiness_rollout_check", "errors", "Fail")(),
		tc.Want(e.Promises.Tally("agent").Deleted-untouched <= 3, "more than the canary was touched")))
}

func TestACheckThatHangsDelaysNoGate(t *testing.T) {
	e := beside(t)
	var asked atomic.Bool
	answer := make(chan struct{})
	monitor := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked.Store(true)
		select {
		case <-answer:
		case <-t.Context().Done():
		}
		if r.Header.Get("Authorization") != "Bearer let-me-in" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	t.Cleanup(monitor.Close)
	folder := t.TempDir()
	e.Must(os.WriteFile(filepath.Join(folder, "token"), []byte("let-me-in"), 0o600))
	settings := fmt.Sprintf("rollout: {checks: [{name: monitor, timeout: 1h, http: {url: %q}}]}", monitor.URL)
	e.AddNodes("node", 2)
	e.run("--check-endpoint", monitor.URL+"="+folder)
	e.roll(settings, agent("1"))
	e.Configure(settings, agent("2"))
	e.Eventually(func() error { return tc.Want(asked.Load(), "the check was not asked") })
	e.AddNode("new", tc.Gated)
	e.opens("new")
	e.condition(daemon.RolloutWaiting, "True Checks")
	close(answer)
	e.rolledOut()
}

func TestAClosedWindowHoldsAReleaseAndNoUndo(t *testing.T) {
	both(t, func(e *env) {
		closed := fmt.Sprintf("rollout: {windows: [{days: [%s]}], progressDeadline: 1s}", time.Now().UTC().AddDate(0, 0, 3).Weekday())
		e.AddNodes("node", 2)
		for _, tag := range []string{"1", "2", "3"} {
			e.roll("rollout: {watch: 0s}", agent(tag))
		}
		first := regexp.MustCompile(`(\w+) +RolloutComplete +agent:1 `).FindStringSubmatch(e.cli("rollout", "history"))[1]
		stays := e.unrestarted("agent")
		e.Configure(closed, agent("4"))
		e.event("WindowClosed", "waiting for the window that opens at")
		// Midnight may have passed since the day was chosen.
		e.Must(errors.Join(matches(e.cli("status"), `window: opens in (2d|47h)`), stays()))

		e.fails("was never proven, or its ControllerRevision is gone; --to can be", "rollout", "undo", "--to", "unknown")
		e.Must(contains(e.cli("rollout", "undo", "--to", first), "(agent:1)"))
		e.Eventually(e.has("agent", census{"agent:1": 2}))
		e.condition(daemon.RolledOut, "RolledBack", "undone by rollout undo")
		e.restart()
		e.Configure("", agent("4"))
		e.AddNode("new", tc.Gated)
		e.opens("new")
		e.quiet()
		e.Must(e.has("agent", census{"agent:1": 3})())

		// Without --to it goes to the newest revision that was not given up.
		e.Must(contains(e.cli("rollout", "undo"), "(agent:2)"))
		e.Eventually(e.has("agent", census{"agent:2": 3}))
		e.Must(tc.Want(!strings.Contains(e.cli("status"), "to revision "+first), "status names the revision of the first undo"))
		e.roll("", agent("5"))
	})
}

func TestPlanAndStatusShowTheSteps(t *testing.T) {
	e := beside(t)
	e.addZones(3, "a", "b")
	e.AddNode("arm", tc.Labelled(corev1.LabelArchStable, "arm64"))
	e.roll("", agent("1"))
	const settings = "rollout: {canarySoak: 1h, steps: [{nodes: 50%, soak: 30m, approve: true}, {selector: pool=typo}, {by: zone, soak: 1h}]}"
	file := filepath.Join(t.TempDir(), "config.yaml")
	e.Must(os.WriteFile(file, []byte(settings), 0o600))
	e.Must(contains(strings.Join(strings.Fields(e.cli("plan", "-f", file)), " "),
		"canary 2 2 1h0m0s no 1h0m0s one node for each group of canaryPer 1 2 4 30m0s yes 30m0s 50% of the nodes 2 0 4",
		"3/a 0 4 1h0m0s no 1h0m0s all nodes with zone=a 3/b 3 7", "3/_none 0 7", "at least 4h30m0s", "no node can take its step 2"))
	mistakes := filepath.Join(t.TempDir(), "config.yaml")
	e.Must(os.WriteFile(mistakes, []byte("rollout: {canarySelector: 'zone,teir!=critical', canaryPer: [kubernetes.io/arch, poool]}"), 0o600))
	e.Must(contains(e.cli("plan", "-f", mistakes), "the label teir of canarySelector", "the label poool of canaryPer", "leaves no canary for the nodes with arm64"))

	e.Configure(settings, agent("2"))
	e.condition(daemon.RolloutWaiting, "True "+string(plan.WaitsForSoak))
	status := e.cli("status")
	e.Must(errors.Join(e.serves("agent:2", "a-1", "arm")(), contains(status, "canary: a-1, arm"), matches(status, `soak: 5\dm left`)))
	e.timesOut("of the soak left")
	end, err := e.controller.Metric("dsreadiness_rollout_soak_end_timestamp_seconds")
	e.Must(errors.Join(err, equal("the soak's end", e.agentStatus().Step.SoakEnds.Unix(), int64(end))))
	e.cli("rollout", "promote")
	e.rolledOut()
}

// A script does not wait between its commands, so the controller may not have recorded the pause yet.
func TestARestartRightAfterAPause(t *testing.T) {
	e := beside(t)
	e.holdARollback()
	e.fails("is rolling back", "rollout", "restart")

	e.controller.Crash()
	e.cli("rollout", "pause")
	restart := e.begin("rollout", "restart")
	e.Eventually(func() error {
		e.Must(restart.running())
		return tc.Want(e.stored("agent").Spec.Template.Annotations[names.RestartedAt] != "", "the template is not marked")
	})
	e.run()
	e.Must(tc.Err(restart.wait()))
}
