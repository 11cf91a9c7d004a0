package plan

import (
	"time"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// Snapshot is all that a plan for one DaemonSet depends on.
type Snapshot struct {
	Now time.Time

	Gate     config.Gate
	Rollout  config.Rollout
	Strategy appsv1.DaemonSetUpdateStrategy // the manifest's
	MinReady time.Duration
	// Drivers are the required CSI drivers that this DaemonSet's pods register.
	Drivers []string
	// Builtin is set when the built-in controller runs beside us.
	Builtin bool

	Record Record
	// TemplateWaits is set while the ConfigMap has a template that the record is to take after its rollback.
	TemplateWaits bool
	Stored        Stored
	// History is the DaemonSet's ControllerRevisions, by their hash label.
	History map[string]*Revision

	// Answers has the latest answer of each check that has been asked.
	Answers []Answer

	Sites []Site
	// Whole is set when Sites is the whole cluster. Otherwise the plan has only
	// the jobs that need no budget, at a cost that is independent of the fleet's size.
	Whole bool
}

// Stored is the DaemonSet as the apiserver has it.
type Stored struct {
	Name     string
	UID      types.UID
	Created  time.Time
	Selector labels.Selector
	// Constraints are those by which the built-in controller places pods.
	Constraints scheduling.Constraints
	// Proven is set when the template is the proven revision.
	Proven bool
	// Observed is set once whoever fills empty nodes has seen the template.
	Observed   bool
	Generation string    // of the template
	Hash       string    // of the ControllerRevision that matches, once there is one
	Holder     types.UID // empty while there is none
	// Withdrawn is when the template last stopped tolerating the gate.
	Withdrawn time.Time

	Paused  bool
	Request Request
}

// Site is a node, or the name of one that is gone, with the pods that are meant for it.
type Site struct {
	Name string
	Node *view.Node
	// Pods may include those of other DaemonSets.
	Pods []*view.Pod
	// CSINode is needed only if the snapshot has Drivers. It is nil if there is none.
	CSINode *view.CSINode

	Memo Memo
	// Busy is the purpose of a job whose effects Pods may not show yet.
	Busy Purpose
}

// SitesOf makes the sites of a whole snapshot from lists.
func SitesOf(nodes []*view.Node, pods []*view.Pod) []Site {
	var sites []Site
	index := map[string]int{}
	at := func(name string) *Site {
		if _, known := index[name]; !known {
			index[name], sites = len(sites), append(sites, Site{Name: name})
		}
		return &sites[index[name]]
	}
	for _, node := range nodes {
		at(node.Name).Node = node
	}
	for _, pod := range pods {
		site := at(pod.Node)
		site.Pods = append(site.Pods, pod)
	}
	return sites
}
