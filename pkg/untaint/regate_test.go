package untaint

import (
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// Each case starts as an open node whose Agent has worked, and is not Ready for an hour.
func TestWhenAnOpenNodeIsGatedAgain(t *testing.T) {
	began := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	pod := func(s *Snapshot) *view.Pod { return s.Required[0].Pods[0] }
	onlyAfterAnOldReboot := func(s *Snapshot) { s.Gate.Regate, s.Node.Marks.BootID = config.Regate{AfterReboot: true}, "earlier" }
	twin := func(s *Snapshot, ready bool) {
		other := s.Required[0]
		other.Key, other.UID, other.Pods = config.Key{Name: "twin"}, "twin", []*view.Pod{{Bound: true, Ready: ready, Controller: view.Controller{UID: "twin"}}}
		s.Required = append(s.Required, other)
		s.Required[0].ByRule, s.Required[1].ByRule = true, true
		s.Gate.Rules = []config.Rule{{AnyOf: []config.Key{s.Required[0].Key, other.Key}}}
	}
	for name, c := range map[string]struct {
		change func(*Snapshot)
		regate view.RegateCause
		spared Spared
	}{
		"as it is":                           {func(*Snapshot) {}, view.AfterUnready, ""},
		"its pod is gone":                    {func(s *Snapshot) { s.Required[0].Pods = nil }, view.AfterUnready, ""},
		"the node is not Ready":              {func(s *Snapshot) { s.Node.Dead = true }, "", ""},
		"another of anyOf is Ready":          {func(s *Snapshot) { twin(s, true) }, "", ""},
		"none of anyOf is Ready":             {func(s *Snapshot) { twin(s, false) }, view.AfterUnready, ""},
		"a dry run":                          {func(s *Snapshot) { s.Gate.DryRun = true }, "", SparedDryRun},
		"the DaemonSet is gone":              {func(s *Snapshot) { s.Required[0] = Required{}.Stored(nil) }, "", SparedLockedOut},
		"it never had the driver":            {func(s *Snapshot) { s.Gate.CSIDrivers = []string{"d"} }, "", SparedLockedOut},
		"it has lost the driver too":         {func(s *Snapshot) { s.Gate.CSIDrivers, s.Node.Marks.BootID = []string{"d"}, "current" }, view.AfterUnready, ""},
		"a rollout has yet to reach it":      {func(s *Snapshot) { s.Required[0].RollingSince = began }, view.AfterUnready, ""},
		"a rollout has deleted its pod":      {func(s *Snapshot) { s.Required[0].RollingSince, s.Required[0].Pods = began, nil }, "", SparedRollout},
		"its replacement was never Ready":    {func(s *Snapshot) { pod(s).Origin, pod(s).WasReady = &view.Origin{}, false }, "", SparedRollout},
		"its replacement fails much later":   {func(s *Snapshot) { pod(s).Origin = &view.Origin{} }, view.AfterUnready, ""},
		"a reboot that we missed":            {onlyAfterAnOldReboot, view.AfterReboot, ""},
		"the same, while the caches fill":    {func(s *Snapshot) { onlyAfterAnOldReboot(s); s.DriversLoading = true }, "", SparedOff},
		"the same, while we replace its pod": {func(s *Snapshot) { onlyAfterAnOldReboot(s); pod(s).Origin, pod(s).WasReady = &view.Origin{}, false }, "", SparedRollout},
	} {
		agent := Required{Pods: []*view.Pod{{Bound: true, WasReady: true, Controller: view.Controller{UID: "agent"}}}}
		s := Snapshot{Now: began, Gate: config.DefaultGate(), Node: &view.Node{}, Required: []Required{agent.Stored(&appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{UID: "agent"}})}}
		s.Gate.Regate.AfterUnready.Duration, s.Node.Status.NodeInfo.BootID = time.Minute, "current"
		c.change(&s)
		first := reviewOpen(s, nil)
		s.Now = began.Add(time.Hour)
		r, spared := reviewOpen(s, first.down), Spared("")
		if r.outage != nil {
			spared = r.outage.Spared
		}
		if r.regate != c.regate || spared != c.spared || first.regate == view.AfterUnready {
			t.Errorf("%s: got %q at first, and then %q, spared for %q", name, first.regate, r.regate, spared)
		}
	}
}

// Each case starts as a node that afterUnready has gated, and whose Agent has no pod.
func TestWhenSwitchingOffOpensANode(t *testing.T) {
	afterUnready, afterReboot := config.Regate{AfterUnready: metav1.Duration{Duration: time.Minute}}, config.Regate{AfterReboot: true}
	for name, c := range map[string]struct {
		inForce, accepted config.Regate
		boot              string
		want              Cause
	}{
		"still on":                       {afterUnready, afterUnready, "first", ""},
		"off":                            {config.Regate{}, config.Regate{}, "first", CauseRegateOff},
		"off, after a reboot":            {config.Regate{}, config.Regate{}, "second", CauseRegateOff},
		"only afterReboot":               {afterReboot, afterReboot, "first", CauseRegateOff},
		"only afterReboot, and a reboot": {afterReboot, afterReboot, "second", ""},
		"still on, and released":         {config.Regate{}, afterUnready, "first", ""},
	} {
		agent := Required{}.Stored(&appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{UID: "agent"}})
		s := Snapshot{Gate: config.DefaultGate(), Node: &view.Node{}, Required: []Required{agent}, AcceptedRegate: c.accepted}
		s.Gate.Regate, s.Node.Status.NodeInfo.BootID = c.inForce, c.boot
		s.Node.Marks = view.Marks{Regated: view.AfterUnready, BootID: "first"}
		if got := Decide(s).Cause; got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
